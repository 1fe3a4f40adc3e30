// The Go flagd provider as a process. FLAGD_* variables configure it. Each line of input names a
// string flag, and each line of output is that flag's value, or "-" if it has none.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"

	flagd "github.com/open-feature/go-sdk-contrib/providers/flagd/pkg"
	"github.com/open-feature/go-sdk/openfeature"
)

func main() {
	provider, err := flagd.NewProvider()
	if err == nil {
		err = openfeature.SetProviderAndWait(provider)
	}
	if err != nil {
		log.Fatal(err)
	}
	client := openfeature.NewDefaultClient()
	for keys := bufio.NewScanner(os.Stdin); keys.Scan(); {
		fmt.Println(client.String(context.Background(), keys.Text(), "-", openfeature.EvaluationContext{}))
	}
}
