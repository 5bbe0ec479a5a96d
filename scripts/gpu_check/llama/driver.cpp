// Times llama.cpp on request, so that it can take turns with jaxinfer without loading the model each time.
//
//   driver MODEL gpu|cpu THREADS REPACK
//
// Each line of input is "CACHE FLASH UBATCH UNIFIED SEQUENCES DEPTH PROMPT STEPS", and is answered with tokens a
// second: of a prefill of PROMPT tokens, or else of STEPS decode steps at DEPTH. As in llama-bench, nothing is sampled.

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <sstream>
#include <string>

#include "llama.h"

namespace {

constexpr int kWarmUpSteps = 4;  // after which llama.cpp has captured its CUDA graph

struct Request {
  std::string cache;
  bool flash, unified;
  int ubatch, sequences, depth, prompt, steps;
};

[[noreturn]] void fail(const char* why) {
  std::cerr << why << std::endl;
  std::exit(1);
}

class Context {
 public:
  Context(llama_model* model, const Request& request, int threads)
      : request_(request), vocab_size_(llama_vocab_n_tokens(llama_model_get_vocab(model))) {
    const int length = request.prompt ? request.prompt : request.depth + kWarmUpSteps + request.steps;
    llama_context_params params = llama_context_default_params();
    params.n_ctx = (length + 255) / 256 * 256 * request.sequences;
    params.n_batch = params.n_ubatch = request.ubatch;
    params.n_seq_max = request.sequences;
    params.n_threads = params.n_threads_batch = threads;
    params.type_k = params.type_v = request.cache == "q4_0" ? GGML_TYPE_Q4_0 : GGML_TYPE_F16;
    params.flash_attn_type = request.flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.kv_unified = request.unified;
    context_ = llama_init_from_model(model, params);
    if (!context_) fail("llama.cpp cannot make this context");
    batch_ = llama_batch_ext_init(context_);
    prefill(request.prompt ? std::min(request.prompt, request.ubatch) : request.depth);  // warms up, or fills
  }

  ~Context() {
    llama_batch_ext_free(batch_);
    llama_free(context_);
  }

  double tokens_per_second() {
    llama_memory_seq_rm(llama_get_memory(context_), -1, request_.depth, -1);
    if (!request_.prompt) decode(request_.depth, kWarmUpSteps);
    const auto started = std::chrono::steady_clock::now();
    if (request_.prompt) {
      prefill(request_.prompt);
    } else {
      decode(request_.depth + kWarmUpSteps, request_.steps);
    }
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - started;
    return (request_.prompt ? request_.prompt : request_.steps * request_.sequences) / took.count();
  }

 private:
  void add(int sequence, llama_pos position, bool wants_logits) {
    const int index = llama_batch_ext_add_token(batch_, sequence, std::rand() % vocab_size_);
    if (index < 0) fail("llama.cpp refused a token");
    llama_batch_ext_set_pos(batch_, index, &position);
    llama_batch_ext_set_output_logits(batch_, index, wants_logits);
  }

  void submit() {
    if (llama_process(context_, LLAMA_PROCESS_TYPE_DECODE, batch_)) fail("llama.cpp failed to run a batch");
    llama_batch_ext_clear(batch_);
  }

  void prefill(int tokens) {
    for (int position = 0; position < tokens; ++position) {
      const bool is_last = position + 1 == tokens;
      add(0, position, is_last);
      if (is_last || (position + 1) % request_.ubatch == 0) submit();
    }
    llama_synchronize(context_);
  }

  void decode(int first, int steps) {
    for (int position = first; position < first + steps; ++position) {
      for (int sequence = 0; sequence < request_.sequences; ++sequence) add(sequence, position, true);
      submit();
      llama_synchronize(context_);
    }
  }

  Request request_;
  int vocab_size_;
  llama_context* context_;
  llama_batch_ext* batch_;
};

void log_warnings(ggml_log_level level, const char* text, void*) {
  if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) std::cerr << text;
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 5) fail("usage: driver MODEL gpu|cpu THREADS REPACK");
  llama_log_set(log_warnings, nullptr);
  llama_backend_init();
  llama_model_params params = llama_model_default_params();
  ggml_backend_dev_t no_devices[] = {nullptr};
  if (std::string(arguments[2]) == "cpu") {
    params.devices = no_devices;
    params.n_gpu_layers = 0;
  } else if (!ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU)) {
    fail("llama.cpp sees no card");
  } else {
    params.n_gpu_layers = -1;
  }
  params.use_extra_bufts = std::atoi(arguments[4]);
  llama_model* model = llama_model_load_from_file(arguments[1], params);
  if (!model) fail("llama.cpp cannot load the model");

  std::unique_ptr<Context> context;  // kept while the request repeats, since a deep cache takes long to fill
  for (std::string line, last; std::getline(std::cin, line); last = line) {
    if (line != last) {
      Request request;
      std::istringstream fields(line);
      fields >> request.cache >> request.flash >> request.ubatch >> request.unified >> request.sequences >>
          request.depth >> request.prompt >> request.steps;
      if (!fields) fail("a request has eight fields");
      context.reset();
      context = std::make_unique<Context>(model, request, std::atoi(arguments[3]));
    }
    std::cout << context->tokens_per_second() << std::endl;
  }
}
