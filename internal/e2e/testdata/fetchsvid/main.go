// Fetchsvid runs in a guest, and prints what go-spiffe's client gets from the endpoint in its environment.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/spiffe/go-spiffe/v2/workloadapi"
)

func main() {
	svids, err := workloadapi.FetchX509SVIDs(context.Background())
	if err != nil {
		log.Fatal(err)
	}
	for _, svid := range svids {
		fmt.Println(svid.ID)
	}
}
