#!/bin/sh
cd "$(dirname "$0")" || exit
status=0

# check NAME ORDER TOTAL
check() {
	got=$(printf '%b' "$2" | sh total.sh)
	if [ "$got" = "$3" ]; then
		echo "ok    $1"
	else
		echo "FAIL  $1: got $got, want $3"
		status=1
	fi
}

check "an empty order" "" 0
check "one of each" "pen,1,2\nink,1,5\n" 7
check "several of one" "pen,3,2\n" 6
exit "$status"
