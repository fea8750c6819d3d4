package main

// reference is the catalog in plain Go, against which the server is checked.
type reference struct {
	vectors []float32
	removed []int64
}

func (r *reference) count() int64 {
	return int64(len(r.vectors) / dimensions)
}

func (r *reference) vector(id int64) []float32 {
	return r.vectors[id*dimensions:][:dimensions]
}

func (r *reference) add(first int64, vectors []float32) {
	r.vectors = append(r.vectors[:first*dimensions], vectors...)
}

func (r *reference) change(ids []int64, vectors []float32) {
	for i, id := range ids {
		copy(r.vector(id), vectors[i*dimensions:])
	}
}

func (r *reference) remove(ids []int64) {
	r.removed = append(r.removed, ids...)
}

// hidden says of each item whether it is removed or among seen.
func (r *reference) hidden(seen []int64) []bool {
	hidden := make([]bool, r.count())
	for _, id := range r.removed {
		hidden[id] = true
	}
	for _, id := range seen {
		hidden[id] = true
	}
	return hidden
}

// best returns the ten best items that are not hidden, best first.
func (r *reference) best(taste []float32, hidden []bool) []Match {
	var best []Match
	for id := int64(0); id < r.count(); id++ {
		if hidden[id] {
			continue
		}
		best = append(best, Match{id, dot(r.vector(id), taste)})
		for i := len(best) - 1; i > 0 && best[i].Score > best[i-1].Score; i-- {
			best[i], best[i-1] = best[i-1], best[i]
		}
		if len(best) > 10 {
			best = best[:10]
		}
	}
	return best
}

func dot(a, b []float32) float32 {
	var sum float32
	for i := range a {
		sum += a[i] * b[i]
	}
	return sum
}
