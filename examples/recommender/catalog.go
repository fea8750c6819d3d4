package main

import (
	"context"
	"fmt"
	"math"

	pb "recommender/halfpipe/v1"
)

// dimensions is the length of an item's vector, and of a user's taste.
const dimensions = 64

// Catalog keeps items on a Halfpipe server, and is safe for concurrent use. An item's id is its row
// in these resident tensors:
//
//	recommender.items    f16[N, 64]
//	recommender.removed  bool[N]
//	recommender.version  i64, the number of edits so far
//
// A call reads one snapshot and stores all of its tensors at once, so no query sees half an edit.
type Catalog struct {
	client pb.ComputeServiceClient
}

// Match is a recommended item. Its score is the dot product of its vector and the user's taste.
type Match struct {
	ID    int64
	Score float32
}

// Create replaces the catalog with any number of vectors, given one after another.
func (c Catalog) Create(ctx context.Context, vectors []float32) error {
	const program = `
		items = f16(rows)
		removed = zeros(len(rows), dtype=bool)
		version = i64(0)
		return items, removed, version`
	_, err := runStream(ctx, c.client, program, tensors{"rows": rowsOf(vectors)},
		storeAs("items", "removed", "version"))
	return err
}

// Recommend returns the ten best items that are not among seen, best first, and the version of the
// catalog that they come from.
func (c Catalog) Recommend(ctx context.Context, taste []float32, seen []int64) ([]Match, int64, error) {
	const program = `
		items = recommender.items
		hidden = isin(arange(len(items)), seen) | recommender.removed
		scores, ids = topk(where(hidden, -inf, f32(items @ f16(taste))), min(10, len(items)))
		version = recommender.version
		return scores, ids, version`
	response, err := c.client.Run(ctx, &pb.RunRequest{
		Program: program,
		Inputs:  tensors{"taste": f32Tensor(taste, dimensions), "seen": i64Tensor(seen)},
	})
	if err != nil {
		return nil, 0, err
	}
	var matches []Match
	scores := f32Values(response.Outputs["scores"])
	for i, id := range i64Values(response.Outputs["ids"]) {
		if !math.IsInf(float64(scores[i]), -1) { // Hidden items fill up an answer if too few are left.
			matches = append(matches, Match{id, scores[i]})
		}
	}
	return matches, i64Values(response.Outputs["version"])[0], nil
}

// Vectors returns the vectors of any number of items, as rounded to f16.
func (c Catalog) Vectors(ctx context.Context, ids []int64) ([]float32, error) {
	const program = `rows = f32(recommender.items[ids])`
	if err := checkIDs(ids); err != nil {
		return nil, err
	}
	outputs, err := runStream(ctx, c.client, program, tensors{"ids": i64Tensor(ids)}, nil)
	if err != nil {
		return nil, err
	}
	return f32Values(outputs["rows"]), nil
}

// Add appends items, and returns the first of their consecutive ids. The server copies only the
// new rows.
func (c Catalog) Add(ctx context.Context, vectors []float32) (int64, error) {
	const program = `
		first = len(recommender.items)
		items = concat([recommender.items, f16(rows)])
		removed = concat([recommender.removed, zeros(len(rows), dtype=bool)])
		version = recommender.version + 1
		return first, items, removed, version`
	response, err := c.client.Run(ctx, &pb.RunRequest{
		Program: program,
		Inputs:  tensors{"rows": rowsOf(vectors)},
		Store:   storeAs("items", "removed", "version"),
	})
	if err != nil {
		return 0, err
	}
	return i64Values(response.Outputs["first"])[0], nil
}

// Change gives items new vectors. The server overwrites their rows in place.
func (c Catalog) Change(ctx context.Context, ids []int64, vectors []float32) error {
	const program = `
		items = scatter(recommender.items, ids, f16(rows))
		version = recommender.version + 1
		return items, version`
	if err := checkIDs(ids); err != nil {
		return err
	}
	if len(vectors) != len(ids)*dimensions { // The server would broadcast a single vector.
		return fmt.Errorf("got %d values for %d items", len(vectors), len(ids))
	}
	_, err := c.client.Run(ctx, &pb.RunRequest{
		Program: program,
		Inputs:  tensors{"ids": i64Tensor(ids), "rows": rowsOf(vectors)},
		Store:   storeAs("items", "version"),
	})
	return err
}

// Remove hides items from everyone. Their rows stay, so that other items keep their ids.
func (c Catalog) Remove(ctx context.Context, ids []int64) error {
	const program = `
		removed = scatter(recommender.removed, ids, True)
		version = recommender.version + 1
		return removed, version`
	if err := checkIDs(ids); err != nil {
		return err
	}
	_, err := c.client.Run(ctx, &pb.RunRequest{
		Program: program,
		Inputs:  tensors{"ids": i64Tensor(ids)},
		Store:   storeAs("removed", "version"),
	})
	return err
}

// Delete frees the catalog's tensors.
func (c Catalog) Delete(ctx context.Context) error {
	_, err := c.client.DeleteTensors(ctx, &pb.DeleteTensorsRequest{Prefix: "recommender"})
	return err
}

// checkIDs refuses negative ids, which the server would count from the end, as NumPy does. The
// server itself refuses those that are too large.
func checkIDs(ids []int64) error {
	for _, id := range ids {
		if id < 0 {
			return fmt.Errorf("no item has the id %d", id)
		}
	}
	return nil
}

func rowsOf(vectors []float32) *pb.Tensor {
	return f32Tensor(vectors, int64(len(vectors)/dimensions), dimensions)
}

// storeAs maps each output NAME to the resident tensor recommender.NAME.
func storeAs(outputs ...string) map[string]string {
	store := map[string]string{}
	for _, name := range outputs {
		store[name] = "recommender." + name
	}
	return store
}
