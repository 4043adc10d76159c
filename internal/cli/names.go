package cli

import (
	"context"

	"github.com/bulkhead-fleet/bulkhead/api"
	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
	"github.com/bulkhead-fleet/bulkhead/placement"
)

// A lister fetches one page of names, for completion. A call that fails gives none.
type lister func(context.Context, *api.Client) []string

func namesOf[T any](items []T, name func(T) string) []string {
	names := make([]string, len(items))
	for i, item := range items {
		names[i] = name(item)
	}
	return names
}

func listTenants(ctx context.Context, c *api.Client) []string {
	spec, _ := c.Fleet.GetFleet(ctx, &pb.GetFleetRequest{})
	return namesOf(spec.GetTenants(), (*pb.Tenant).GetName)
}

func listTenancies(ctx context.Context, c *api.Client) []string {
	return append(listTenants(ctx, c), placement.Shared, placement.Claimable)
}

func listPools(ctx context.Context, c *api.Client) []string {
	spec, _ := c.Fleet.GetFleet(ctx, &pb.GetFleetRequest{})
	return namesOf(spec.GetPools(), func(pool *pb.Pool) string { return pool.Tenant + "/" + pool.Name })
}

func listDestinations(withTenant bool) lister {
	return func(ctx context.Context, c *api.Client) []string {
		spec, _ := c.Fleet.GetFleet(ctx, &pb.GetFleetRequest{})
		return namesOf(spec.GetDestinations(), func(d *pb.Destination) string {
			if withTenant {
				return d.Tenant + "/" + d.Name
			}
			return d.Name
		})
	}
}

// listSessions has a page for each set of states, so that those which have ended do not crowd out the rest.
func listSessions(sets ...[]string) lister {
	return func(ctx context.Context, c *api.Client) (ids []string) {
		for _, states := range sets {
			page, _ := c.Sessions.ListSessions(ctx, &pb.ListSessionsRequest{Filter: &pb.SessionFilter{States: states}, PageSize: maxPageSize})
			ids = append(ids, namesOf(page.GetSessions(), (*pb.Session).GetId)...)
		}
		return ids
	}
}

func listNodes(ctx context.Context, c *api.Client) []string {
	page, _ := c.Nodes.ListNodes(ctx, &pb.ListNodesRequest{PageSize: maxPageSize})
	return namesOf(page.GetNodes(), (*pb.Node).GetName)
}

func listJoinTokens(ctx context.Context, c *api.Client) []string {
	page, _ := c.Nodes.ListJoinTokens(ctx, &pb.ListJoinTokensRequest{PageSize: maxPageSize})
	return namesOf(page.GetTokens(), (*pb.JoinToken).GetId)
}

func listGateways(ctx context.Context, c *api.Client) []string {
	list, _ := c.Gateways.ListGateways(ctx, &pb.ListGatewaysRequest{})
	return namesOf(list.GetGateways(), (*pb.Gateway).GetName)
}

func listServers(ctx context.Context, c *api.Client) []string {
	list, _ := c.Servers.ListServers(ctx, &pb.ListServersRequest{})
	return namesOf(list.GetServers(), (*pb.Server).GetName)
}

func listTokens(ctx context.Context, c *api.Client) []string {
	page, _ := c.Tokens.ListTokens(ctx, &pb.ListTokensRequest{PageSize: maxPageSize})
	return namesOf(page.GetTokens(), (*pb.Token).GetName)
}

func listSecrets(ctx context.Context, c *api.Client) []string {
	page, _ := c.Secrets.ListSecrets(ctx, &pb.ListSecretsRequest{PageSize: maxPageSize})
	return namesOf(page.GetSecrets(), (*pb.Secret).GetName)
}

func listApprovals(ctx context.Context, c *api.Client) []string {
	page, _ := c.Approvals.ListApprovals(ctx, &pb.ListApprovalsRequest{PageSize: maxPageSize})
	return namesOf(page.GetApprovals(), (*pb.Approval).GetId)
}

func listArtifacts(ctx context.Context, c *api.Client) []string {
	page, _ := c.Artifacts.ListArtifacts(ctx, &pb.ListArtifactsRequest{PageSize: maxPageSize})
	return namesOf(page.GetArtifacts(), (*pb.Artifact).GetId)
}

func listReceipts(ctx context.Context, c *api.Client) []string {
	page, _ := c.Stops.ListReceipts(ctx, &pb.ListReceiptsRequest{PageSize: maxPageSize})
	return namesOf(page.GetReceipts(), (*pb.Receipt).GetId)
}
