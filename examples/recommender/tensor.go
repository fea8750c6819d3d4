package main

import (
	"encoding/binary"
	"math"

	pb "recommender/halfpipe/v1"
)

// A tensor's data is its elements in row-major order, little-endian. Go has no f16, so floats
// travel as f32 and the programs cast them.

// f32Tensor packs values into a tensor of the given shape.
func f32Tensor(values []float32, shape ...int64) *pb.Tensor {
	data := make([]byte, 0, 4*len(values))
	for _, value := range values {
		data = binary.LittleEndian.AppendUint32(data, math.Float32bits(value))
	}
	return &pb.Tensor{Dtype: "f32", Shape: shape, Data: data}
}

// i64Tensor packs values, of which there may be none, into a one-dimensional tensor.
func i64Tensor(values []int64) *pb.Tensor {
	data := make([]byte, 0, 8*len(values))
	for _, value := range values {
		data = binary.LittleEndian.AppendUint64(data, uint64(value))
	}
	return &pb.Tensor{Dtype: "i64", Shape: []int64{int64(len(values))}, Data: data}
}

// f32Values unpacks a tensor of type f32.
func f32Values(tensor *pb.Tensor) []float32 {
	values := make([]float32, len(tensor.Data)/4)
	for i := range values {
		values[i] = math.Float32frombits(binary.LittleEndian.Uint32(tensor.Data[4*i:]))
	}
	return values
}

// i64Values unpacks a tensor of type i64.
func i64Values(tensor *pb.Tensor) []int64 {
	values := make([]int64, len(tensor.Data)/8)
	for i := range values {
		values[i] = int64(binary.LittleEndian.Uint64(tensor.Data[8*i:]))
	}
	return values
}
