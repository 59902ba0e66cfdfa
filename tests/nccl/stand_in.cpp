// A stand-in for libnccl.so.2, for tests on the emulated device. It is not NCCL, and involves no GPU.
//
// It moves data between processes through files, by the rules that NCCL documents:
// - Calls match by their order on a communicator and nothing else, so unrelated calls of equal size
//   mix their data unnoticed. Calls of unequal size, and calls that lack a peer, wait until aborted.
// - A non-blocking communicator starts a thread for each call, answers ncclInProgress, and takes no
//   call until it is ready again. STAND_IN_THREADS names a file that gains a byte for each thread.
// - No thread may be inside a call on a communicator that is aborted or asked for its errors. One that
//   was split with splitShare stops working when its parent is aborted.
// - Sends and receives make progress together only inside a group.
//
// With -DWITH_NCCL_HEADER the compiler checks every function here against NVIDIA's own header.

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#ifdef WITH_NCCL_HEADER
#include <nccl.h>
#else
enum ncclResult_t {
  ncclSuccess = 0,
  ncclSystemError = 2,
  ncclInvalidArgument = 4,
  ncclInvalidUsage = 5,
  ncclInProgress = 7
};
enum ncclRedOp_t { ncclSum = 0, ncclMax = 2, ncclMin = 3, ncclAvg = 4 };
enum ncclDataType_t { ncclUint8 = 1, ncclInt64 = 4, ncclFloat32 = 7, ncclBfloat16 = 9 };
struct ncclUniqueId {
  char internal[128];
};
struct ncclConfig_t {
  size_t size;
  unsigned magic, version;
  int blocking, cgaClusterSize, minCTAs, maxCTAs;
  const char* netName;
  int splitShare;
};
using ncclComm_t = struct ncclComm*;
using cudaStream_t = struct CUstream_st*;
#endif

#ifndef STAND_IN_VERSION
#define STAND_IN_VERSION 22703
#endif

using Bytes = std::vector<uint8_t>;

struct ncclComm {
  std::string folder, prefix;
  int size, rank;
  std::vector<uint64_t> sent, received;
  std::atomic<ncclResult_t> status{ncclSuccess};
  bool is_blocking, shares;
  std::shared_ptr<std::atomic<bool>> aborted = std::make_shared<std::atomic<bool>>(false);
  std::atomic<bool> is_in_call{false};
  std::thread worker;

  ncclComm(std::string folder, int size, int rank, const ncclConfig_t* config)
      : folder(folder), size(size), rank(rank), sent(size), received(size),
        is_blocking(config->blocking != 0), shares(config->splitShare == 1) {
    if (const char* chosen = getenv("NCCL_COMM_BLOCKING")) is_blocking = atoi(chosen);
  }

  void require_idle(const char* call) const {
    if (is_in_call) fprintf(stderr, "%s while a thread is inside a call\n", call), abort();
  }

  std::string path(int from, int to, uint64_t count) const {
    using std::to_string;
    return folder + "/" + prefix + to_string(from) + "-" + to_string(to) + "-" + to_string(count);
  }

  void post(int peer, const uint8_t* bytes, size_t len) {
    std::string name = path(rank, peer, sent[peer]++), draft = name + "~";
    FILE* file = fopen(draft.c_str(), "wb");
    if (!file || fwrite(bytes, 1, len, file) != len || fclose(file)) throw ncclSystemError;
    if (rename(draft.c_str(), name.c_str())) throw ncclSystemError;
  }

  void pause(unsigned microseconds) const {
    if (*aborted) throw ncclInvalidUsage;
    usleep(microseconds);
  }

  Bytes take(int peer, size_t len) {
    std::string name = path(peer, rank, received[peer]++);
    FILE* file;
    while (!(file = fopen(name.c_str(), "rb"))) pause(100);
    Bytes bytes(len + 1);
    bytes.resize(fread(bytes.data(), 1, bytes.size(), file));
    fclose(file);
    unlink(name.c_str());
    while (bytes.size() != len) pause(1000);
    return bytes;
  }

  // Gives member p the block at `p * step` of `bytes`, and returns the members' blocks for this one.
  std::vector<Bytes> swap(const Bytes& bytes, size_t step, size_t len) {
    for (int peer = 0; peer < size; peer++) post(peer, bytes.data() + peer * step, len);
    std::vector<Bytes> blocks;
    for (int peer = 0; peer < size; peer++) blocks.push_back(take(peer, len));
    return blocks;
  }

  ncclResult_t start(std::function<void()> work) {
    if (status != ncclSuccess) return ncclInvalidUsage;
    if (worker.joinable()) worker.join();
    auto attempt = [this, work] {
      try {
        work();
        return status = ncclSuccess;
      } catch (ncclResult_t error) {
        return status = error;
      }
    };
    if (is_blocking) {
      is_in_call = true;
      ncclResult_t result = attempt();
      is_in_call = false;
      return result;
    }
    if (const char* name = getenv("STAND_IN_THREADS")) {
      if (FILE* file = fopen(name, "a")) fputc('.', file), fclose(file);
    }
    status = ncclInProgress;
    worker = std::thread(attempt);
    return ncclInProgress;
  }
};

namespace {

// The emulated device's memory is the host's, and its streams have always caught up.
Bytes load(const void* from, size_t len) {
  return Bytes(static_cast<const uint8_t*>(from), static_cast<const uint8_t*>(from) + len);
}

void store(void* to, size_t offset, const Bytes& bytes) {
  std::copy(bytes.begin(), bytes.end(), static_cast<uint8_t*>(to) + offset);
}

size_t width(ncclDataType_t type) {
  switch (type) {
    case ncclUint8: return 1;
    case ncclBfloat16: return 2;
    case ncclFloat32: return 4;
    case ncclInt64: return 8;
    default: abort();
  }
}

struct Bfloat16 {
  uint16_t bits;
  Bfloat16(float value) {
    uint32_t wide;
    memcpy(&wide, &value, 4);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const {
    uint32_t wide = uint32_t{bits} << 16;
    float value;
    memcpy(&value, &wide, 4);
    return value;
  }
};

// Goes round the ring from `last + 1`, rounding to T at each step. Floats are averaged by scaling
// each part first, and integers by dividing the sum.
template <class T>
Bytes reduce_as(const std::vector<Bytes>& blocks, ncclRedOp_t op, size_t last) {
  constexpr bool is_integer = std::is_integral_v<T>;
  const size_t size = blocks.size();
  Bytes result(blocks[0].size());
  for (size_t at = 0; at < result.size() / sizeof(T); at++) {
    auto part = [&](size_t step) {
      T value = reinterpret_cast<const T*>(blocks[(last + 1 + step) % size].data())[at];
      return op == ncclAvg && !is_integer ? T(value * T(1.0f / size)) : value;
    };
    T total = part(0);
    for (size_t step = 1; step < size; step++) {
      if (op == ncclMax) total = std::max(total, part(step));
      else if (op == ncclMin) total = std::min(total, part(step));
      else if (op == ncclSum || op == ncclAvg) total = T(total + part(step));
      else throw ncclInvalidArgument;
    }
    reinterpret_cast<T*>(result.data())[at] = op == ncclAvg && is_integer ? T(total / T(size)) : total;
  }
  return result;
}

Bytes reduce(const std::vector<Bytes>& blocks, ncclDataType_t type, ncclRedOp_t op, size_t last) {
  if (type == ncclUint8) return reduce_as<uint8_t>(blocks, op, last);
  if (type == ncclInt64) return reduce_as<int64_t>(blocks, op, last);
  if (type == ncclFloat32) return reduce_as<float>(blocks, op, last);
  return reduce_as<Bfloat16>(blocks, op, last);
}

struct Group {
  int depth = 0;
  ncclComm_t comm = nullptr;
  std::vector<std::function<void()>> sends, receives;
};
thread_local Group group;

// Outside a group a send would wait for its receive, so two ranks that both send first would hang.
ncclResult_t join_group(ncclComm_t comm, int peer) {
  if (peer < 0 || peer >= comm->size) return ncclInvalidArgument;
  if (group.depth == 0 || (group.comm && group.comm != comm)) return ncclInvalidUsage;
  group.comm = comm;
  return ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) { return *version = STAND_IN_VERSION, ncclSuccess; }

const char* ncclGetErrorString(ncclResult_t) { return "the stand-in failed"; }

const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const char* folder = getenv("TMPDIR");
  snprintf(id->internal, sizeof id->internal, "%s/nccl-XXXXXX", folder ? folder : "/tmp");
  return mkdtemp(id->internal) ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (rank < 0 || rank >= size || config->magic != 0xcafebeef) return ncclInvalidArgument;
#ifdef WITH_NCCL_HEADER
  ncclConfig_t expected = NCCL_CONFIG_INITIALIZER;
  if (config->size != expected.size || config->nvlsCTAs != expected.nvlsCTAs ||
      config->netName != expected.netName || config->commName != expected.commName)
    return ncclInvalidArgument;
#endif
  ncclComm_t comm = *made = new ncclComm(id.internal, size, rank, config);
  return comm->start([comm] { comm->swap({0}, 0, 1); });
}

// Only into a copy of the parent, and only once.
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* made,
                           ncclConfig_t* config) {
  if (color != 0 || key != parent->rank || config->magic != 0xcafebeef) return ncclInvalidArgument;
  *made = nullptr;
  return parent->start([parent, made, config = *config] {
    parent->swap({0}, 0, 1);
    ncclComm_t child = new ncclComm(parent->folder, parent->size, parent->rank, &config);
    child->prefix = "child-";
    if (parent->shares) child->aborted = parent->aborted;
    __atomic_store_n(made, child, __ATOMIC_RELEASE);
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* status) {
  comm->require_idle(__func__);
  return *status = comm->status, ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->require_idle(__func__);
  *comm->aborted = true;
  if (comm->worker.joinable()) comm->worker.join();
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t) {
  return comm->start([=, len = count * width(type)] {
    std::vector<Bytes> blocks = comm->swap(load(from, len), 0, len);
    for (int peer = 0; peer < comm->size; peer++) store(to, peer * len, blocks[peer]);
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t) {
  return comm->start([=, len = count * width(type)] {
    store(to, 0, reduce(comm->swap(load(from, len), 0, len), type, op, 0));
  });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t) {
  return comm->start([=, len = count * width(type)] {
    std::vector<Bytes> blocks = comm->swap(load(from, comm->size * len), len, len);
    store(to, 0, reduce(blocks, type, op, comm->rank));
  });
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t) {
  if (root < 0 || root >= comm->size) return ncclInvalidArgument;
  return comm->start([=, len = count * width(type)] {
    Bytes own = comm->rank == root ? load(from, len) : Bytes(len);
    store(to, 0, comm->swap(own, 0, len)[root]);
  });
}

ncclResult_t ncclGroupStart() { return group.depth++, ncclSuccess; }

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t) {
  if (ncclResult_t refusal = join_group(comm, peer)) return refusal;
  size_t len = count * width(type);
  group.sends.push_back([=] { comm->post(peer, load(from, len).data(), len); });
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t) {
  if (ncclResult_t refusal = join_group(comm, peer)) return refusal;
  group.receives.push_back([=] { store(to, 0, comm->take(peer, count * width(type))); });
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return ncclInvalidUsage;
  if (--group.depth > 0 || !group.comm) return ncclSuccess;
  Group ended;
  std::swap(ended, group);
  return ended.comm->start([ended] {
    for (const auto& send : ended.sends) send();
    for (const auto& receive : ended.receives) receive();
  });
}

}  // extern "C"
