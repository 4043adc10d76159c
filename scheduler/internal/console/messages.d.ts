// As much of the public API's JSON as the console reads. A Go test holds each name here to the schema.
declare namespace pb {
  interface Token { name: string; role: string; tenant: string; pools: string[]; state: string }

  interface Fleet { pools: Pool[] }
  interface Pool { name: string; tenant: string; sensitivity: string; vcpus: number; memory: string; require_drill: boolean }
  interface FleetStatus {
    partitions: PartitionStatus[];
    gateways: Record<string, number>;
    sessions: Record<string, number>;
    holds: Hold[];
    hold_count: number;
    unconfirmed_receipts: Receipt[];
    unconfirmed_receipt_count: number;
    pending_approvals: number;
  }
  interface PartitionStatus { nodes: Record<string, number>; cores: number; free_cores: number }

  interface Server { name: string; address: string; state: string }
  interface ListServersResponse { servers: Server[]; quorum: boolean }

  interface Partition { sensitivity: string; tenancy: string }
  interface Node {
    name: string;
    state: string;
    problem: string;
    partition: Partition;
    claimed_by: string;
    address: string;
    runtime: string;
    isolation: string;
    cores: number;
    free_cores: number;
    cores_by_pool: Record<string, number>;
    memory_mib: number;
    free_memory_mib: number;
    sessions: number;
    parked_sessions: number;
    warm_vms: number;
  }
  interface ListNodesResponse { nodes: Node[]; next_page_token: string }

  interface Session {
    id: string;
    state: string;
    pool: string;
    tenant: string;
    node: string;
    cpus: number[];
    isolation: string;
    image: string;
    vcpus: number;
    memory_mib: number;
    command: string[];
    group: string;
    user: string;
    labels: Record<string, string>;
    exit_code?: number;
    reason: string;
    holds: Hold[];
    supervisions: Hold[];
    created_at: string;
    started_at?: string;
    ended_at?: string;
    evidence: string;
    waking: boolean;
  }
  interface ListSessionsResponse { sessions: Session[]; next_page_token: string }
  interface Explanation { summary: string; obstacles: Obstacle[] }
  interface Obstacle { rule: string; nodes: number; detail: string }
  interface ProcessEvent { output?: Output; exit_code?: number }
  interface Output { offset: string; data: string }

  interface Scope { kind: string; name: string }
  interface Hold { id: string; scope: Scope; action: string; kind: string; who: string; reason: string; created_at?: string; node: string }
  interface ListHoldsResponse { holds: Hold[]; next_page_token: string }
  interface Receipt {
    id: string;
    action: string;
    scope: Scope;
    confirmed: boolean;
    unconfirmed: number;
    parties: Party[];
    sessions: number;
    acknowledged_at: string;
    deadline: string;
    lifted: Hold[];
    remaining: Hold[];
    supervisions: Hold[];
    who: string;
    reason: string;
    freed: number;
    rate: number;
    nomad_job_count: number;
    keep_evidence: boolean;
  }
  interface Party { kind: string; name: string; confirmed: boolean; confirmed_after?: string; sessions: number; keep_running: number; removed: boolean }
  interface ListReceiptsResponse { receipts: Receipt[]; next_page_token: string }

  interface Approval {
    id: string;
    session: string;
    pool: string;
    user: string;
    asked_by: string;
    exec?: ExecRequest;
    input?: InputRequest;
    call?: ToolCall;
    created_at: string;
    expires_at: string;
  }
  interface ExecRequest { command: string[]; env: string[]; workdir: string; unix_user: string; stdin: boolean; terminal: boolean; timeout?: string; drop_unread: boolean }
  interface InputRequest { process: string; offset: string; append: boolean; data?: Payload }
  interface ToolCall { destination: string; tool: string; method: string; host: string; path: string; query: string; headers: string[]; body?: Payload }
  interface Payload { size: number; sha256: string; preview: string; unshown: number }
  interface ListApprovalsResponse { approvals: Approval[]; next_page_token: string }

  interface AuditRecord { producer: string; event: AuditEvent }
  interface AuditEvent {
    time: string;
    kind: string;
    action: string;
    outcome: string;
    pool: string;
    who: string;
    subject: string;
    rule: string;
    reason: string;
    details: Record<string, string>;
    count: string;
  }
  interface SearchAuditResponse { records: AuditRecord[]; next_page_token: string }

  interface DrillStatus { pool: string; required: boolean; passes: DrillPass[] }
  interface DrillPass { runtime: string; isolation: string; recorded_by: string; recorded_at: string }
  interface DrillReport {
    version: number;
    outcome: string;
    pool: string;
    node: string;
    runtime: string;
    isolation: string;
    recorded_at: string;
    warnings: string[];
    objectives: DrillObjective[];
    cases: DrillObjective[];
  }
  interface DrillObjective { name: string; start: string; result: string; detected: boolean; detail: string }
}

// What each procedure answers, or streams.
interface Answers {
  "ApprovalService/Approve": pb.Approval;
  "ApprovalService/Deny": pb.Approval;
  "ApprovalService/ListApprovals": pb.ListApprovalsResponse;
  "AuditService/SearchAudit": pb.SearchAuditResponse;
  "DrillService/GetDrillStatus": pb.DrillStatus;
  "FleetService/GetFleet": pb.Fleet;
  "FleetService/GetFleetStatus": pb.FleetStatus;
  "GuestService/AttachProcess": pb.ProcessEvent;
  "NodeService/GetNode": pb.Node;
  "NodeService/ListNodes": pb.ListNodesResponse;
  "ServerService/ListServers": pb.ListServersResponse;
  "SessionService/ExplainSession": pb.Explanation;
  "SessionService/GetSession": pb.Session;
  "SessionService/ListSessions": pb.ListSessionsResponse;
  "StopService/GetReceipt": pb.Receipt;
  "StopService/ListHolds": pb.ListHoldsResponse;
  "StopService/ListReceipts": pb.ListReceiptsResponse;
  "StopService/Pause": pb.Receipt;
  "StopService/Resume": pb.Receipt;
  "StopService/Revoke": pb.Receipt;
  "TokenService/GetOwnToken": pb.Token;
}
