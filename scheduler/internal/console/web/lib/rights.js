// What a token may do, so that it is offered nothing else. The servers decide; see docs/access.md.

/** @typedef {keyof typeof ROLES} Right */

const ROLES = {
  read: ["operator", "on-call", "tenant-admin", "harness", "auditor"],
  nodes: ["operator", "on-call", "auditor"],
  output: ["operator", "tenant-admin", "harness"],
  approvals: ["operator", "on-call", "tenant-admin", "harness"],
  decide: ["operator", "on-call", "tenant-admin"],
  pause: ["operator", "on-call", "tenant-admin", "harness", "stopper"],
  resume: ["operator", "on-call", "tenant-admin", "harness"],
  revoke: ["operator", "tenant-admin"],
  stops: ["operator", "on-call", "tenant-admin", "harness", "auditor", "stopper"],
};

/** The kinds of hold that each role may lift. @type {Record<string, string[] | undefined>} */
const LIFTS = {
  "operator": ["harness", "ramp", "tenant", "operator", "tripwire", "restore"],
  "on-call": ["harness", "ramp", "tenant", "operator", "tripwire"],
  "tenant-admin": ["harness", "ramp", "tenant"],
  "harness": ["harness", "ramp"],
};

/** @param {pb.Token} me @param {Right} right */
export function may(me, right) {
  if (me.state === "suspended" && right !== "pause" && right !== "stops") return false;
  return ROLES[right].includes(me.role) && !(right === "nodes" && me.tenant);
}

/** The kinds of scope that the token reaches, narrowest first. @param {pb.Token} me */
export function scopeKinds(me) {
  if (me.pools.length > 0) return ["session", "pool"];
  return me.tenant ? ["session", "pool", "tenant"] : ["session", "pool", "tenant", "node", "fleet"];
}

/** The one scope that covers all that the token reaches, if there is one. @param {pb.Token} me @returns {pb.Scope | undefined} */
export function widestScope(me) {
  if (me.pools.length > 0) return me.pools.length === 1 ? { kind: "pool", name: me.pools[0] } : undefined;
  return { kind: me.tenant ? "tenant" : "fleet", name: me.tenant };
}

/** @param {pb.Token} me @param {pb.Hold} hold */
export function mayLift(me, { kind, action, scope }) {
  return may(me, "resume") && action !== "supervise" && scopeKinds(me).includes(scope.kind) && Boolean(LIFTS[me.role]?.includes(kind));
}
