package main

import (
	"context"
	"fmt"
	"math"
	"sort"
)

// Rounding two unit vectors to f16 moves their dot product by at most about 2^-10.
const tolerance = 0.001

// An edit does to the reference what one call did to the server's catalog.
type edit func(*reference)

// An answer is a query, with what the server said.
type answer struct {
	taste   []float32
	seen    []int64
	matches []Match
	version int64
}

// checkAnswers replays the edits, and checks each answer at the version that it names.
func checkAnswers(r *reference, edits []edit, answers []answer) error {
	sort.Slice(answers, func(i, j int) bool { return answers[i].version < answers[j].version })
	var version int64
	for _, answer := range answers {
		for ; version < answer.version; version++ {
			edits[version](r)
		}
		if err := checkAnswer(r, answer); err != nil {
			return fmt.Errorf("wrong answer at version %d: %w", version, err)
		}
	}
	return nil
}

// checkAnswer compares scores rank by rank, and not ids, since rounding may swap near ties.
func checkAnswer(r *reference, answer answer) error {
	hidden := r.hidden(answer.seen)
	best := r.best(answer.taste, hidden)
	if len(answer.matches) != len(best) {
		return fmt.Errorf("got %d items, want %d", len(answer.matches), len(best))
	}
	for rank, got := range answer.matches {
		if got.ID < 0 || got.ID >= r.count() || hidden[got.ID] {
			return fmt.Errorf("item %d is unknown, seen, removed or repeated", got.ID)
		}
		hidden[got.ID] = true
		if want := dot(r.vector(got.ID), answer.taste); !near(got.Score, want) {
			return fmt.Errorf("item %d scores %g, want %g", got.ID, got.Score, want)
		}
		if !near(got.Score, best[rank].Score) {
			return fmt.Errorf("rank %d is %+v, want %+v", rank, got, best[rank])
		}
	}
	return nil
}

// checkVectors reads every fiftieth item back from the server.
func checkVectors(ctx context.Context, r *reference, catalog Catalog) error {
	var ids []int64
	for id := int64(0); id < r.count(); id += 50 {
		ids = append(ids, id)
	}
	vectors, err := catalog.Vectors(ctx, ids)
	if err != nil {
		return err
	}
	for i, id := range ids {
		for j, want := range r.vector(id) {
			if got := vectors[i*dimensions+j]; !near(got, want) {
				return fmt.Errorf("element %d of item %d is %g, want %g", j, id, got, want)
			}
		}
	}
	return nil
}

func near(a, b float32) bool {
	return math.Abs(float64(a-b)) <= tolerance
}
