package main

import (
	"context"
	"io"

	pb "recommender/halfpipe/v1"
)

const chunkBytes = 1 << 20

var elementBytes = map[string]int{
	"bool": 1, "u8": 1, "i8": 1, "f16": 2, "bf16": 2, "f32": 4, "i32": 4, "i64": 8,
}

// tensors are a call's inputs or outputs, by name.
type tensors = map[string]*pb.Tensor

// runStream runs a program on tensors of any size: inputs and outputs travel in chunks.
// store maps outputs to the resident names that keep them, and the other outputs are returned.
func runStream(ctx context.Context, client pb.ComputeServiceClient,
	program string, inputs tensors, store map[string]string) (tensors, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := client.RunStream(ctx)
	if err != nil {
		return nil, err
	}
	// The server reads chunks whether or not we read results, so one goroutine can do both in turn.
	// io.EOF means that the server ended the call early, and Recv then returns its reason.
	if err := send(stream, program, inputs, store); err != nil && err != io.EOF {
		return nil, err
	}
	return receive(stream)
}

func send(stream pb.ComputeService_RunStreamClient,
	program string, inputs tensors, store map[string]string) error {
	start := &pb.RunRequest{Program: program, Inputs: tensors{}, Store: store}
	for name, input := range inputs {
		start.Inputs[name] = &pb.Tensor{Dtype: input.Dtype, Shape: input.Shape}
	}
	err := stream.Send(&pb.RunStreamRequest{Part: &pb.RunStreamRequest_Start{Start: start}})
	if err != nil {
		return err
	}
	for name, input := range inputs {
		for sent := 0; sent < len(input.Data); sent += chunkBytes {
			data := input.Data[sent:]
			if len(data) > chunkBytes {
				data = data[:chunkBytes]
			}
			chunk := &pb.Chunk{Name: name, Offset: int64(sent / elementBytes[input.Dtype]), Data: data}
			err := stream.Send(&pb.RunStreamRequest{Part: &pb.RunStreamRequest_Chunk{Chunk: chunk}})
			if err != nil {
				return err
			}
		}
	}
	return stream.CloseSend()
}

func receive(stream pb.ComputeService_RunStreamClient) (tensors, error) {
	outputs := tensors{}
	for {
		response, err := stream.Recv()
		if err == io.EOF { // The status is OK. Only now are the outputs final, and stores made.
			return outputs, nil
		}
		if err != nil {
			return nil, err
		}
		for _, info := range response.GetHeader().GetOutputs() {
			outputs[info.Name] = &pb.Tensor{Dtype: info.Dtype, Shape: info.Shape}
		}
		if chunk := response.GetChunk(); chunk != nil {
			output := outputs[chunk.Name]
			output.Data = append(output.Data, chunk.Data...)
		}
	}
}
