// Recommender keeps a million items on a Halfpipe server, and recommends them to several users
// while it adds, changes and removes items. Then it checks every answer with a plain loop.
//
// catalog.go, stream.go and tensor.go are what a service would copy.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"math/rand"
	"os"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	pb "recommender/halfpipe/v1"
)

var (
	server    = flag.String("server", "localhost:50051", "the server's `address`")
	itemCount = flag.Uint("items", 1_000_000, "items at the start")
	userCount = flag.Uint("users", 4, "users who ask at the same time")
	seenCount = flag.Uint("seen", 2000, "items that every second user has seen at the start")
	editCount = flag.Uint("edits", 9, "edits to make meanwhile")
	seed      = flag.Int64("seed", 1, "the seed of the made-up items and users")
)

func main() {
	log.SetFlags(0)
	flag.Parse()
	if err := run(); err != nil {
		log.Fatal("recommender: ", err)
	}
}

func run() error {
	// Debian 12 has gRPC 1.33. From 1.63 on, prefer grpc.NewClient with insecure.NewCredentials().
	connection, err := grpc.Dial(*server, grpc.WithInsecure())
	if err != nil {
		return err
	}
	defer connection.Close()
	catalog := Catalog{pb.NewComputeServiceClient(connection)}

	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	defer cancel()
	if token := os.Getenv("HALFPIPE_TOKEN"); token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+token)
	}

	rng := rand.New(rand.NewSource(*seed))
	vectors := randomVectors(rng, int(*itemCount))
	start := time.Now()
	if err := catalog.Create(ctx, vectors); err != nil {
		return fmt.Errorf("storing the items: %w", err)
	}
	defer catalog.Delete(ctx)
	fmt.Printf("Stored %d items as f16 in %.2f s\n", *itemCount, time.Since(start).Seconds())

	start = time.Now()
	edits, answers, err := serve(ctx, catalog, rng)
	if err != nil {
		return err
	}
	fmt.Printf("Served %d queries during %d edits in %.2f s\n",
		len(answers), len(edits), time.Since(start).Seconds())

	start = time.Now()
	expected := &reference{vectors: vectors}
	if err := checkAnswers(expected, edits, answers); err != nil {
		return err
	}
	if err := checkVectors(ctx, expected, catalog); err != nil {
		return err
	}
	fmt.Printf("All %d answers match a plain Go loop, which took %.2f s\n",
		len(answers), time.Since(start).Seconds())
	return nil
}

// serve lets each user browse in a goroutine while one more user edits the catalog.
func serve(ctx context.Context, catalog Catalog, rng *rand.Rand) ([]edit, []answer, error) {
	users := make([]*user, *userCount)
	var done atomic.Bool
	results := make(chan error)
	for i := range users {
		browser := &user{taste: randomVectors(rng, 1)}
		if i%2 == 1 && *itemCount > 0 {
			browser.seen = make([]int64, *seenCount)
			for j := range browser.seen {
				browser.seen[j] = rng.Int63n(int64(*itemCount))
			}
		}
		users[i] = browser
		go func() { results <- browser.browse(ctx, catalog, &done) }()
	}

	curator := &user{taste: randomVectors(rng, 1)}
	edits, err := curator.curate(ctx, catalog, int(*editCount), rng)
	done.Store(true)
	for range users {
		if result := <-results; err == nil {
			err = result
		}
	}

	answers := curator.answers
	for _, browser := range users {
		answers = append(answers, browser.answers...)
	}
	return edits, answers, err
}
