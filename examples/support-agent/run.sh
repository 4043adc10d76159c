#!/bin/sh
# run.sh DIRECTORY plays the operator and then the harness, on the fleet that the CLI finds.
# It leaves the patch, the session's id and the help desk's log in DIRECTORY.
set -eu
out=${1:?usage: run.sh DIRECTORY}
mkdir "$out"
out=$(cd "$out" && pwd)
cd "$(dirname "$0")"
PATH=$PATH:$PWD/../../bin
step() { printf '\n== %s\n' "$*"; }

step "Start the help desk"
CGO_ENABLED=0 go build -buildvcs=false -o "$out/helpdesk" ./helpdesk
"$out/helpdesk" >"$out/helpdesk.log" &
helpdesk=$!
trap 'kill "$helpdesk"; rm -f "$out/helpdesk" "$out/harness.token"' EXIT
trap 'exit 130' INT TERM
until [ -s "$out/helpdesk.log" ]; do
	kill -0 "$helpdesk"
	sleep 0.1
done
port=$(head -n 1 "$out/helpdesk.log")

step "As the operator, declare the pool, and make its harness a token"
sed "s/:8041/:$port/" fleet.yaml | bulkhead apply -f - >/dev/null
(umask 077 && bulkhead token create "harness-$$" --role harness --pool shop/support-agent --ttl 1h >"$out/harness.token")
harness() { bulkhead --token-file "$out/harness.token" "$@"; }

step "As the harness, run the agent on ticket 41"
session=$(harness run -d --pool shop/support-agent --param ticket=41 \
	-e TICKET=41 -e "HELPDESK=http://helpdesk.example.test:$port" \
	--file agent.sh:/agent.sh --file project/total.sh:/work/project/total.sh --file project/test.sh:/work/project/test.sh \
	-- sh /agent.sh)
echo "$session" >"$out/session"
harness session logs --follow "$session"
harness session wait "$session" >/dev/null

step "The VM is gone. This is what left it"
harness artifact list --session "$session"
patch=$(harness artifact list --session "$session" | awk '$4 == "/work/fix.patch" { print $1 }')
harness artifact get "$patch" "$out"
cat "$out/fix.patch"
