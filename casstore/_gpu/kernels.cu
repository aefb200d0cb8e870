// casstore's CUDA kernels. No thread waits for another, so the same source also runs on a host,
// one thread after another in any order, given `threadIdx`, `atomicExch` and their like.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__

// ---- BLAKE3, unkeyed, with 32 bytes of output. A "leaf" is the specification's 1 KiB chunk.

enum : u32 { LEAF_START = 1, LEAF_END = 2, PARENT = 4, ROOT = 8 };
enum : u32 { BLOCK_BYTES = 64, LEAF_BYTES = 1024 };

struct Message {
    u64 address;
    u64 length;
    u64 first_leaf;  // leaves of all earlier messages; an empty message has one leaf
};

struct alignas(16) Quad {
    u32 word[4];
};

INLINE u32 rotate_right(u32 word, int bits) { return (word >> bits) | (word << (32 - bits)); }

INLINE void mix(u32& a, u32& b, u32& c, u32& d, u32 x, u32 y) {
    a += b + x;
    d = rotate_right(d ^ a, 16);
    c += d;
    b = rotate_right(b ^ c, 12);
    a += b + y;
    d = rotate_right(d ^ a, 8);
    c += d;
    b = rotate_right(b ^ c, 7);
}

INLINE void set_to_iv(u32* cv) {
    cv[0] = 0x6A09E667, cv[1] = 0xBB67AE85, cv[2] = 0x3C6EF372, cv[3] = 0xA54FF53A;
    cv[4] = 0x510E527F, cv[5] = 0x9B05688C, cv[6] = 0x1F83D9AB, cv[7] = 0x5BE0CD19;
}

// Updates the chaining value `cv` and scrambles the block `m`. Unrolled, all stays in registers.
INLINE void compress(u32* cv, u32* m, u64 counter, u32 length, u32 flags) {
    u32 v[16];
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] = cv[i];
    set_to_iv(v + 8);
    v[12] = (u32)counter, v[13] = (u32)(counter >> 32), v[14] = length, v[15] = flags;
#pragma unroll
    for (int round = 0; round < 7; round++) {
        mix(v[0], v[4], v[8], v[12], m[0], m[1]);
        mix(v[1], v[5], v[9], v[13], m[2], m[3]);
        mix(v[2], v[6], v[10], v[14], m[4], m[5]);
        mix(v[3], v[7], v[11], v[15], m[6], m[7]);
        mix(v[0], v[5], v[10], v[15], m[8], m[9]);
        mix(v[1], v[6], v[11], v[12], m[10], m[11]);
        mix(v[2], v[7], v[8], v[13], m[12], m[13]);
        mix(v[3], v[4], v[9], v[14], m[14], m[15]);
        const u32 next[16] = {m[2], m[6],  m[3],  m[10], m[7], m[0],  m[4],  m[13],
                              m[1], m[11], m[12], m[5],  m[9], m[14], m[15], m[8]};
#pragma unroll
        for (int i = 0; i < 16; i++) m[i] = next[i];
    }
#pragma unroll
    for (int i = 0; i < 8; i++) cv[i] = v[i] ^ v[i + 8];
}

// Pads with zeros, and never touches a byte outside [bytes, bytes + length).
INLINE void load_block(u32* m, const u8* bytes, u32 length) {
    if (length == BLOCK_BYTES && (u64)bytes % 16 == 0) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const Quad quad = ((const Quad*)bytes)[i];
#pragma unroll
            for (int j = 0; j < 4; j++) m[4 * i + j] = quad.word[j];
        }
    } else if (length == BLOCK_BYTES) {
        // Three bytes at the ends, and between them 15 aligned words, shifted into place.
        const u32 head = 4 - (u64)bytes % 4;
        const u32* middle = (const u32*)(bytes + head);
        u32 words[17] = {};
        for (u32 i = 0; i < head; i++) words[0] |= (u32)bytes[i] << 8 * (4 - head + i);
        for (u32 i = 0; i < 4 - head; i++) words[16] |= (u32)bytes[head + 60 + i] << 8 * i;
#pragma unroll
        for (int i = 0; i < 15; i++) words[i + 1] = middle[i];
#pragma unroll
        for (int i = 0; i < 16; i++)
            m[i] = (u32)(((u64)words[i + 1] << 32 | words[i]) >> 8 * (4 - head));
    } else {
#pragma unroll
        for (u32 i = 0; i < 16; i++) {
            m[i] = 0;
#pragma unroll
            for (u32 j = 0; j < 4; j++)
                if (4 * i + j < length) m[i] |= (u32)bytes[4 * i + j] << 8 * j;
        }
    }
}

INLINE void hash_leaf(u32* cv, const Message& message, u64 leaf, bool is_root) {
    const u8* bytes = (const u8*)message.address + leaf * LEAF_BYTES;
    const u64 rest = message.length - leaf * LEAF_BYTES;
    u32 left = rest < LEAF_BYTES ? (u32)rest : (u32)LEAF_BYTES;
    u32 flags = LEAF_START;
    set_to_iv(cv);
    do {
        const u32 length = left < BLOCK_BYTES ? left : (u32)BLOCK_BYTES;
        left -= length;
        if (left == 0) flags |= is_root ? LEAF_END | ROOT : LEAF_END;
        u32 m[16];
        load_block(m, bytes, length);
        compress(cv, m, leaf, length, flags);
        bytes += BLOCK_BYTES;
        flags = 0;
    } while (left > 0);
}

INLINE u64 message_of(const Message* messages, u64 count, u64 leaf) {
    u64 low = 0, high = count;
    while (high - low > 1) {
        const u64 middle = (low + high) / 2;
        if (messages[middle].first_leaf <= leaf) low = middle;
        else high = middle;
    }
    return low;
}

// One thread hashes one leaf and then climbs the tree. Of two siblings, the first to finish leaves
// its value in `nodes` and stops; the second makes their parent. A subtree is known by its first
// leaf, and a parent by the first leaf of its right child.
//
// `nodes` has 8 words a leaf. `arrived` has one, zero before the launch and zero again after it.
extern "C" __global__ void hash_messages(const Message* messages, u64 count, u64 total_leaves,
                                         volatile u32* nodes, u32* arrived, u32* digests) {
    const u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    if (thread >= total_leaves) return;
    const u64 index = message_of(messages, count, thread);
    const Message message = messages[index];
    const u64 leaves = message.length ? (message.length + LEAF_BYTES - 1) / LEAF_BYTES : 1;
    nodes += 8 * message.first_leaf;
    arrived += message.first_leaf;

    u64 node = thread - message.first_leaf;
    u32 cv[8];
    hash_leaf(cv, message, node, leaves == 1);

    for (u64 span = 1; span < leaves; span *= 2) {
        const u64 left = node & ~(2 * span - 1), right = left + span;
        if (right >= leaves) continue;  // no sibling at this height
#pragma unroll
        for (int i = 0; i < 8; i++) nodes[8 * node + i] = cv[i];
        __threadfence();
        if (atomicExch(arrived + right, 1u) == 0) return;
        __threadfence();
        arrived[right] = 0;

        u32 m[16];
#pragma unroll
        for (int i = 0; i < 8; i++) m[i] = nodes[8 * left + i], m[i + 8] = nodes[8 * right + i];
        set_to_iv(cv);
        compress(cv, m, 0, BLOCK_BYTES, 2 * span >= leaves ? PARENT | ROOT : PARENT);
        node = left;
    }
#pragma unroll
    for (int i = 0; i < 8; i++) digests[8 * index + i] = cv[i];
}

// ---- Byte planes.

struct Join {
    u64 target;
    u64 length;       // of the target, in bytes
    u64 width;        // a power of two; with one plane, the join is a copy
    u64 first_plane;  // index into `planes`
};

// Interleaves planes into targets. Thread block `i` does `joins[i]`.
extern "C" __global__ void join_planes(const Join* joins, const u64* planes) {
    const Join join = joins[blockIdx.x];
    u32 shift = 0;
    while (join.width >> shift > 1) shift++;
    // The block size is a multiple of every width, so a thread stays on one plane.
    const u8* plane = (const u8*)planes[join.first_plane + threadIdx.x % join.width];
    u8* target = (u8*)join.target;
    for (u64 i = threadIdx.x; i < join.length; i += blockDim.x) target[i] = plane[i >> shift];
}
