package fleet

import (
	"strings"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

// presets are the ready-made destinations. Each has what its usual clients need and no more.
// Its credential says how a secret is sent, if the file names one.
var presets = map[string]func(repository string) *pb.Destination{
	"github-read": func(repository string) *pb.Destination { return github(repository, false) },
	"github-push": func(repository string) *pb.Destination { return github(repository, true) },
	"pypi":        pypi,
	"pypi-files":  pypiFiles,
	"npm":         npm,
	"anthropic":   anthropic,
	"openai":      openAI,
	"gemini":      gemini,
}

// newTool takes a query as pairs of a key and its pattern.
func newTool(name, method, path string, query ...string) *pb.Tool {
	tool := &pb.Tool{Name: name, Method: method, Path: path}
	if len(query) > 0 {
		tool.Query = map[string]string{}
	}
	for i := 0; i < len(query); i += 2 {
		tool.Query[query[i]] = query[i+1]
	}
	return tool
}

// newRead is newTool for one that changes nothing at its origin.
func newRead(name, method, path string, query ...string) *pb.Tool {
	tool := newTool(name, method, path, query...)
	tool.Read = true
	return tool
}

// github is git's smart HTTP protocol for one repository, whose URL may or may not end in ".git".
func github(repository string, push bool) *pb.Destination {
	owner, name, _ := strings.Cut(repository, "/")
	base, sample := "/"+owner+"/{"+name+","+name+".git}", "/"+repository+".git"
	d := &pb.Destination{
		Url:        "https://github.com",
		Purpose:    "Clone and fetch " + repository,
		Credential: &pb.Credential{As: asBasic, Username: "x-access-token"},
		Tools: []*pb.Tool{
			newRead("fetch-refs", "GET", base+"/info/refs", "service", "git-upload-pack"),
			newRead("fetch", "POST", base+"/git-upload-pack"),
		},
		Expect: []*pb.Example{
			{Allow: "GET " + sample + "/info/refs?service=git-upload-pack"},
			{Allow: "POST /" + repository + "/git-upload-pack"},
			{Deny: "POST /" + repository + "-other.git/git-upload-pack"},
		},
	}
	if !push {
		d.Expect = append(d.Expect,
			&pb.Example{Deny: "GET " + sample + "/info/refs?service=git-receive-pack"},
			&pb.Example{Deny: "POST " + sample + "/git-receive-pack"})
		return d
	}
	d.Purpose = "Fetch from and push to " + repository
	d.Tools = append(d.Tools,
		newRead("push-refs", "GET", base+"/info/refs", "service", "git-receive-pack"),
		newTool("push", "POST", base+"/git-receive-pack"))
	d.Expect = append(d.Expect,
		&pb.Example{Allow: "POST " + sample + "/git-receive-pack"},
		&pb.Example{Deny: "POST /" + repository + "-other.git/git-receive-pack"})
	return d
}

// pypi is the index. It has the files' tools too, for a mirror that serves both from one host.
func pypi(string) *pb.Destination {
	d := pypiFiles("")
	d.Url, d.Purpose = "https://pypi.org", "Find Python packages"
	d.Tools = append(d.Tools, newRead("index", "GET", "/simple/*/"))
	d.Expect = append(d.Expect, &pb.Example{Allow: "GET /simple/requests/"}, &pb.Example{Deny: "GET /manage/account/"})
	return d
}

func pypiFiles(string) *pb.Destination {
	return &pb.Destination{
		Url:        "https://files.pythonhosted.org",
		Purpose:    "Download Python packages",
		Credential: &pb.Credential{As: asBasic, Username: "__token__"},
		Tools: []*pb.Tool{
			newRead("download", "GET", "/packages/**"),
			newRead("probe", "HEAD", "/packages/**"), // before reading a wheel's metadata by range
		},
		Expect: []*pb.Example{
			{Allow: "GET /packages/ab/cd/ef01/demo-1.0%2Bcpu-py3-none-any.whl.metadata"},
			{Deny: "POST /legacy/"},
		},
	}
}

func npm(string) *pb.Destination {
	return &pb.Destination{
		Url:        "https://registry.npmjs.org",
		Purpose:    "Install npm packages",
		Credential: &pb.Credential{As: asBearer},
		Tools: []*pb.Tool{
			newRead("package", "GET", "/*"),
			newRead("scoped-package", "GET", "/@*%2f*"),
			newRead("tarball", "GET", "/*/-/*.tgz"),
			newRead("scoped-tarball", "GET", "/@*/*/-/*.tgz"),
		},
		Expect: []*pb.Example{
			{Allow: "GET /left-pad"},
			{Allow: "GET /@types%2fnode"},
			{Allow: "GET /@types/node/-/node-22.0.0.tgz"},
			{Deny: "PUT /left-pad"},
			{Deny: "GET /-/npm/v1/tokens"},
			{Deny: "GET /-%2fwhoami"},
		},
	}
}

// The model APIs leave out files, batches and stored responses, through which sessions that share a
// key could read each other's work. Generating is no read: a request can have the provider call tools of its own.

func anthropic(string) *pb.Destination {
	return &pb.Destination{
		Url:        "https://api.anthropic.com",
		Purpose:    "Call Anthropic's models",
		Credential: &pb.Credential{As: asHeader, Header: "X-Api-Key"},
		Tools: []*pb.Tool{
			newTool("messages", "POST", "/v1/messages", "beta", "*"),
			newRead("count-tokens", "POST", "/v1/messages/count_tokens", "beta", "*"),
			newRead("models", "GET", "/v1/models", "beta", "*", "limit", "*", "after_id", "*", "before_id", "*"),
			newRead("model", "GET", "/v1/models/*", "beta", "*"),
		},
		Expect: []*pb.Example{
			{Allow: "POST /v1/messages"},
			{Allow: "POST /v1/messages/count_tokens?beta=true"},
			{Deny: "POST /v1/files"},
			{Deny: "GET /v1/messages/batches"},
		},
	}
}

func openAI(string) *pb.Destination {
	return &pb.Destination{
		Url:        "https://api.openai.com",
		Purpose:    "Call OpenAI's models",
		Credential: &pb.Credential{As: asBearer},
		Tools: []*pb.Tool{
			newTool("responses", "POST", "/v1/responses"),
			newTool("chat", "POST", "/v1/chat/completions"),
			newRead("embeddings", "POST", "/v1/embeddings"),
			newRead("models", "GET", "/v1/models"),
			newRead("model", "GET", "/v1/models/*"),
		},
		Expect: []*pb.Example{
			{Allow: "POST /v1/responses"},
			{Allow: "POST /v1/chat/completions"},
			{Deny: "GET /v1/chat/completions"},
			{Deny: "POST /v1/files"},
		},
	}
}

func gemini(string) *pb.Destination {
	const models = "/{v1,v1beta}/models"
	return &pb.Destination{
		Url:        "https://generativelanguage.googleapis.com",
		Purpose:    "Call Google's Gemini models",
		Credential: &pb.Credential{As: asHeader, Header: "X-Goog-Api-Key"},
		Tools: []*pb.Tool{
			newTool("generate", "POST", models+"/*:generateContent"),
			newTool("stream", "POST", models+"/*:streamGenerateContent", "alt", "*"),
			newRead("count-tokens", "POST", models+"/*:countTokens"),
			newRead("embed", "POST", models+"/*:embedContent"),
			newRead("embed-many", "POST", models+"/*:batchEmbedContents"),
			newRead("models", "GET", models, "pageSize", "*", "pageToken", "*"),
			newRead("model", "GET", models+"/*"),
		},
		Expect: []*pb.Example{
			{Allow: "POST /v1beta/models/gemini-2.5-flash:generateContent"},
			{Allow: "POST /v1beta/models/gemini-2.5-flash:streamGenerateContent?alt=sse"},
			{Deny: "POST /v1beta/models/gemini-2.5-flash:generateContent?key=another"},
			{Deny: "POST /upload/v1beta/files"},
		},
	}
}
