// How every kernel divides its work. An array is `row_count` rows of `row_length` entries, each
// row is split into `chunks_per_row` chunks, and a team of blockDim.x threads takes one chunk.
// A short row gets a few threads and a long one many teams, so that both fill the GPU.

typedef long long Index;

#define KERNEL extern "C" __global__ void
#define DEVICE __device__ inline
#define IN(type) const type* __restrict__
#define OUT(type) type* __restrict__
#define ROW_LAYOUT Index row_count, Index row_length, Index chunks_per_row
#define GET_CHUNK const Chunk chunk = get_chunk(row_count, row_length, chunks_per_row)
#define FOR(i, first, last) \
    _Pragma("unroll 4") for (int i = (first) + threadIdx.x; i < (last); i += blockDim.x)

struct Chunk {
    Index index, row;
    int first, last;
    bool is_idle;  // beyond the last row: no entries, but it must join the reductions
    DEVICE bool is_team_leader() const { return !is_idle && threadIdx.x == 0; }
};

DEVICE Chunk get_chunk(ROW_LAYOUT) {
    const Index index = Index(blockIdx.x) * blockDim.y + threadIdx.y;
    if (index >= row_count * chunks_per_row) return {0, 0, 0, 0, true};
    // Chunks are whole multiples of a warp of 32 threads, so that their loads stay aligned.
    const Index size = (row_length + 32 * chunks_per_row - 1) / (32 * chunks_per_row) * 32;
    const Index first = index % chunks_per_row * size, last = first + size;
    const Index end = last < row_length ? last : row_length;
    return {index, index / chunks_per_row, int(first), int(end), false};
}

// Reduce one `value` from each thread of a team, in a fixed order, and return the result to all
// of them. Every thread of the block must call this.
template <class Combine>
DEVICE double reduce_team(double value, Combine combine) {
    for (int step = blockDim.x < 32 ? blockDim.x / 2 : 16; step; step /= 2)
        value = combine(value, __shfl_xor_sync(0xffffffffu, value, step));
    if (blockDim.x <= 32) return value;
    __shared__ double warp_results[32];
    const int warp_count = blockDim.x / 32;
    double* team_results = warp_results + threadIdx.y * warp_count;
    __syncthreads();
    if (threadIdx.x % 32 == 0) team_results[threadIdx.x / 32] = value;
    __syncthreads();
    value = team_results[0];
    for (int warp = 1; warp < warp_count; ++warp) value = combine(value, team_results[warp]);
    return value;
}

#define TEAM_SUM(value) reduce_team(value, [](double a, double b) { return a + b; })
#define TEAM_MAX(value) reduce_team(value, [](double a, double b) { return fmax(a, b); })
