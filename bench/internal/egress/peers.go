package egress

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/bulkhead-fleet/bulkhead/bench/internal/devfleet"
)

// scripts/setup puts the peers here.
const (
	mitmdumpPath = ".cache/mitmproxy/bin/mitmdump"
	nginxPath    = ".cache/nginx/nginx"
)

// peerAddress is free, since the suite has a network of its own and runs one peer at a time.
const peerAddress = "127.0.0.1:8443"

func (r *rig) startMitmproxy(ctx context.Context, l load) (proxy, error) {
	return r.startPeer(ctx, l, mitmproxy, exec.Command(mitmdumpPath, "--quiet", "--set", "confdir="+filepath.Join(r.Dir, "mitmproxy"),
		"--mode", "reverse:https://"+r.origin.address(l.http2)+"@"+peerAddress, "--certs", r.origin.pairFile,
		"--set", "ssl_verify_upstream_trusted_ca="+r.origin.certFile, "--set", "onboarding=false",
		"--modify-headers", "/~q/Authorization/Bearer "+r.origin.secret))
}

const nginxConfig = `
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
	access_log off;
	client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
	keepalive_requests 1000000;
	upstream origin {
		server %[1]s;
		keepalive 16;
		keepalive_requests 1000000;
	}
	server {
		listen %[2]s ssl http2;
		ssl_protocols TLSv1.3;
		ssl_certificate %[3]q;
		ssl_certificate_key %[3]q;
		location / {
			proxy_pass https://origin;
			proxy_http_version 1.1;
			proxy_set_header Connection "";
			proxy_set_header Authorization "Bearer %[4]s";
			proxy_ssl_protocols TLSv1.3;
			proxy_ssl_verify on;
			proxy_ssl_name %[5]s;
			proxy_ssl_trusted_certificate %[6]q;
		}
	}
}
`

func (r *rig) startNginx(ctx context.Context, l load) (proxy, error) {
	dir, err := r.TempDir(nginx)
	if err != nil {
		return proxy{}, err
	}
	config := fmt.Appendf(nil, nginxConfig, r.origin.address(false), peerAddress, r.origin.pairFile, r.origin.secret, originHost, r.origin.certFile)
	if err := os.WriteFile(filepath.Join(dir, "nginx.conf"), config, 0o600); err != nil {
		return proxy{}, err
	}
	return r.startPeer(ctx, l, nginx, exec.Command(nginxPath, "-p", dir, "-c", "nginx.conf", "-e", "stderr"))
}

func (r *rig) startPeer(ctx context.Context, l load, name string, cmd *exec.Cmd) (proxy, error) {
	peer, err := devfleet.StartProcess(ctx, cmd, filepath.Join(r.Dir, name+".log"), devfleet.Listens("tcp", peerAddress))
	if err != nil {
		return proxy{}, err
	}
	call := func(ctx context.Context, requests int) error {
		client := exec.CommandContext(ctx, r.client, append(r.clientArgs(l, requests), "-via", peerAddress)...)
		client.Env = []string{"SSL_CERT_FILE=" + r.origin.certFile, "GOMAXPROCS=1"} // A session has one vCPU.
		if output, err := client.CombinedOutput(); err != nil {
			return fmt.Errorf("through %s: %w: %s", name, err, output)
		}
		return nil
	}
	return proxy{pids: map[string]int{name: peer.Pid}, call: call, stop: peer.Stop}, nil
}
