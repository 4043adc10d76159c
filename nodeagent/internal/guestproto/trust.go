package guestproto

// Where a guest keeps a binding's CA, below /etc.
const (
	// CAFile has the session's CA alone.
	CAFile = "bulkhead/ca.pem"
	// BundleFile has the image's own roots too, for destinations whose TLS is not inspected.
	BundleFile = "bulkhead/ca-bundle.pem"
)

// TrustEnv leads to those files the tools that bring roots of their own, or look where a bare image has none.
func TrustEnv() (env []string) {
	for _, name := range []string{
		"SSL_CERT_FILE", // OpenSSL, Go, Ruby, httpx and uv
		"CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT", "CARGO_HTTP_CAINFO",
		"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "AWS_CA_BUNDLE", "NIX_SSL_CERT_FILE",
	} {
		env = append(env, name+"=/etc/"+BundleFile)
	}
	// These add to the tool's own roots.
	return append(env, "NODE_EXTRA_CA_CERTS=/etc/"+CAFile, "DENO_CERT=/etc/"+CAFile)
}
