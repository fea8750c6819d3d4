// One call on gRPC's completion queue API, as a bidirectional stream of raw bytes.
#pragma once

#include <grpc/grpc.h>
#include <grpcpp/generic/async_generic_service.h>

#include <atomic>

namespace halfpipe {

// It turns the queue's events into calls of an Observer, and deletes itself after the last one. Any
// thread may start an operation, and none of them calls the observer before it returns.
class CallStream {
 public:
  // Called on the queue's threads, possibly on several at once.
  class Observer {
   public:
    // A read fails both when the client half-closes and when the call is cancelled.
    virtual void OnReadDone(bool ok) = 0;
    virtual void OnWriteDone(bool ok) = 0;
    // At most once. The observer must still finish the call.
    virtual void OnCancel() = 0;
    // The last event. The stream is deleted after it.
    virtual void OnDone() = 0;

   protected:
    ~Observer() = default;
  };

  class Acceptor {
   public:
    // A call has arrived. Observe() it, before starting any operation.
    virtual void Accept(CallStream& stream) = 0;
    // The stream has been deleted, perhaps without ever having had a call.
    virtual void OnDeleted() = 0;

   protected:
    ~Acceptor() = default;
  };

  // Makes a stream that waits for the next call, or for the server to shut down.
  static void Await(grpc::AsyncGenericService& service, grpc::ServerCompletionQueue& queue,
                    Acceptor& acceptor) {
    auto* const stream = new CallStream(acceptor);
    stream->context_.AsyncNotifyWhenDone(&stream->closed_);
    service.RequestCall(&stream->context_, &stream->stream_, &queue, &queue, &stream->arrived_);
  }

  // Handles an event of the queue.
  static void Dispatch(void* tag, bool ok) {
    const auto [stream, handler] = *static_cast<Tag*>(tag);
    (stream->*handler)(ok);
    if (--stream->pending_ > 0) return;
    if (stream->observer_ != nullptr) stream->observer_->OnDone();
    Acceptor& acceptor = stream->acceptor_;
    delete stream;
    acceptor.OnDeleted();
  }

  // `observer` lives until its OnDone().
  void Observe(Observer& observer) { observer_ = &observer; }
  grpc::GenericServerContext& context() { return context_; }
  // After a failed read: whether the call broke off, rather than being half-closed.
  bool IsCancelled() {
    return is_cancelled_ || grpc_call_failed_before_recv_message(context_.c_call()) != 0;
  }

  // One read and one write may be in flight. Neither may start once the call is being finished.
  void Read(grpc::ByteBuffer& message) {
    ++pending_;
    stream_.Read(&message, &read_);
  }
  void Write(const grpc::ByteBuffer& message) {
    ++pending_;
    stream_.Write(message, &written_);
  }
  // Every call ends with one of these two, with no write in flight.
  void Finish(const grpc::Status& status) { stream_.Finish(status, &finished_); }
  // Sends the headers, the message and OK as one batch.
  void FinishWith(const grpc::ByteBuffer& last) {
    stream_.WriteAndFinish(last, {}, grpc::Status::OK, &finished_);
  }

 private:
  struct Tag {
    CallStream* stream;
    void (CallStream::*handler)(bool ok);
  };

  explicit CallStream(Acceptor& acceptor) : acceptor_(acceptor) {}

  void OnArrived(bool ok) {
    if (!ok) {
      pending_ = 1;  // without a call, this is the only event
      return;
    }
    acceptor_.Accept(*this);
    NoteCancelCondition();
  }
  void OnRead(bool ok) { observer_->OnReadDone(ok); }
  void OnWritten(bool ok) { observer_->OnWriteDone(ok); }
  void OnFinished(bool /*ok*/) {}
  // Another thread may get this event while Accept() is still running, or even before it.
  void OnClosed(bool /*ok*/) {
    if (!context_.IsCancelled()) return;
    is_cancelled_ = true;
    NoteCancelCondition();
  }
  void NoteCancelCondition() {
    if (--cancel_conditions_ == 0) observer_->OnCancel();
  }

  Acceptor& acceptor_;
  Observer* observer_ = nullptr;
  // Events still to be handled. Every call arrives, is finished and closes.
  std::atomic<int> pending_ = 3;
  // OnCancel() waits for two things: Accept() has returned, and the call is cancelled.
  std::atomic<int> cancel_conditions_ = 2;
  std::atomic<bool> is_cancelled_ = false;
  Tag arrived_{this, &CallStream::OnArrived};
  Tag read_{this, &CallStream::OnRead};
  Tag written_{this, &CallStream::OnWritten};
  Tag finished_{this, &CallStream::OnFinished};
  Tag closed_{this, &CallStream::OnClosed};
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
};

}  // namespace halfpipe
