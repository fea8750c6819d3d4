package main

import (
	"context"
	"fmt"
	"math"
	"math/rand"
	"sync/atomic"
)

// A user is a made-up customer, who keeps every answer for the check.
type user struct {
	taste   []float32
	seen    []int64
	answers []answer
}

// ask gets recommendations, and returns their ids and the catalog's version.
func (u *user) ask(ctx context.Context, catalog Catalog) ([]int64, int64, error) {
	matches, version, err := catalog.Recommend(ctx, u.taste, u.seen)
	if err != nil {
		return nil, 0, err
	}
	u.answers = append(u.answers, answer{u.taste, u.seen, matches, version})
	ids := make([]int64, len(matches))
	for i, match := range matches {
		ids[i] = match.ID
	}
	return ids, version, nil
}

// browse asks until done is set, and at least twice. What is recommended then counts as seen.
func (u *user) browse(ctx context.Context, catalog Catalog, done *atomic.Bool) error {
	for len(u.answers) < 2 || !done.Load() {
		ids, _, err := u.ask(ctx, catalog)
		if err != nil {
			return err
		}
		u.seen = append(u.seen, ids...)
	}
	return nil
}

// curate adds, changes and removes items in turn, and returns its edits in order. Each edit alters
// the user's own ten best items, so one that is lost or half made shows in the next answer.
func (u *user) curate(ctx context.Context, catalog Catalog, count int, rng *rand.Rand) ([]edit, error) {
	var edits []edit
	for {
		ids, version, err := u.ask(ctx, catalog)
		if err != nil {
			return nil, err
		}
		if version != int64(len(edits)) {
			return nil, fmt.Errorf("got version %d after %d edits", version, len(edits))
		}
		if len(edits) == count {
			return edits, nil
		}
		ids = ids[:len(ids)/2]
		switch len(edits) % 3 {
		case 0:
			var first int64
			vectors := append(randomVectors(rng, 999), u.taste...)
			first, err = catalog.Add(ctx, vectors)
			edits = append(edits, func(r *reference) { r.add(first, vectors) })
		case 1:
			vectors := append(randomVectors(rng, len(ids)-1), u.taste...)
			err = catalog.Change(ctx, ids, vectors)
			edits = append(edits, func(r *reference) { r.change(ids, vectors) })
		case 2:
			err = catalog.Remove(ctx, ids)
			edits = append(edits, func(r *reference) { r.remove(ids) })
		}
		if err != nil {
			return nil, err
		}
	}
}

// randomVectors returns count vectors of length 1, one after another.
func randomVectors(rng *rand.Rand, count int) []float32 {
	vectors := make([]float32, count*dimensions)
	for start := 0; start < len(vectors); start += dimensions {
		vector := vectors[start:][:dimensions]
		for i := range vector {
			vector[i] = float32(rng.NormFloat64())
		}
		length := float32(math.Sqrt(float64(dot(vector, vector))))
		for i := range vector {
			vector[i] /= length
		}
	}
	return vectors
}
