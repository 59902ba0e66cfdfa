//! A pool's freed blocks. Each block is in two linked lists, one of all blocks and one of its size,
//! so both the newest of a size and the oldest of all are found in constant time.

use super::Address;

#[derive(Clone, Copy, Default)]
pub(super) struct Block {
    pub address: Address,
    pub bytes: usize,
}

/// Each doubling of the size has 2 to this power of size classes.
const CLASS_BITS: u32 = 4;
const SMALLEST_BYTES: usize = 64;
/// No device has this much memory.
const LARGEST_BYTES: usize = 1 << 48;
const CLASSES: usize = class_index(LARGEST_BYTES) + 1;

/// Rounds up by at most a sixteenth, so that nearby sizes share buffers.
pub(super) fn size_class(bytes: usize) -> Option<usize> {
    let bytes = bytes.max(SMALLEST_BYTES);
    let low_bits = (1 << (bytes.ilog2() - CLASS_BITS)) - 1;
    (bytes <= LARGEST_BYTES).then(|| (bytes + low_bits) & !low_bits)
}

/// Numbers the results of [`size_class`] from 0.
const fn class_index(bytes: usize) -> usize {
    let doublings = (bytes.ilog2() - SMALLEST_BYTES.ilog2()) as usize;
    (doublings << CLASS_BITS) + (bytes >> (bytes.ilog2() - CLASS_BITS)) - (1 << CLASS_BITS)
}

/// Indices of nodes.
#[derive(Clone, Copy, Default)]
struct Links {
    older: u32,
    newer: u32,
}

#[derive(Clone, Copy, Default)]
struct Node {
    block: Block,
    by_age: Links,
    by_size: Links,
}

/// A node without a block. It closes the ring of all blocks, and ends the list of each size.
const END: u32 = 0;

pub(super) struct FreeList {
    nodes: Vec<Node>,
    /// The newest node of each size class.
    newest: Box<[u32]>,
    /// The first node that is not in use. Each links to the next as its older one.
    vacant: u32,
    len: usize,
}

impl Default for FreeList {
    fn default() -> Self {
        let newest = vec![END; CLASSES].into();
        Self { nodes: vec![Node::default()], newest, vacant: END, len: 0 }
    }
}

impl FreeList {
    pub fn len(&self) -> usize {
        self.len
    }

    fn node(&mut self, index: u32) -> &mut Node {
        &mut self.nodes[index as usize]
    }

    /// Adds a block whose size is a result of [`size_class`].
    pub fn add(&mut self, block: Block) {
        let mut index = self.vacant;
        if index == END {
            index = self.nodes.len().try_into().expect("a pool has fewer than 2^32 blocks");
            self.nodes.push(Node::default());
        }
        self.vacant = self.node(index).by_age.older;
        let of_all = std::mem::replace(&mut self.node(END).by_age.older, index);
        let of_size = std::mem::replace(&mut self.newest[class_index(block.bytes)], index);
        self.node(of_all).by_age.newer = index;
        self.node(of_size).by_size.newer = index;
        let [by_age, by_size] = [of_all, of_size].map(|older| Links { older, newer: END });
        *self.node(index) = Node { block, by_age, by_size };
        self.len += 1;
    }

    /// Takes the block of a node, unless that is [`END`].
    #[inline]
    fn remove(&mut self, index: u32) -> Option<Block> {
        let Node { block, by_age, by_size } = *(index != END).then(|| self.node(index))?;
        self.node(by_age.older).by_age.newer = by_age.newer;
        self.node(by_age.newer).by_age.older = by_age.older;
        self.node(by_size.older).by_size.newer = by_size.newer;
        match by_size.newer {
            END => self.newest[class_index(block.bytes)] = by_size.older,
            newer => self.node(newer).by_size.older = by_size.older,
        }
        self.node(index).by_age.older = std::mem::replace(&mut self.vacant, index);
        self.len -= 1;
        Some(block)
    }

    /// Takes the newest block of this size, which is the likeliest to be in the processor's cache.
    pub fn take_newest(&mut self, bytes: usize) -> Option<Block> {
        self.remove(self.newest[class_index(bytes)])
    }

    pub fn take_oldest(&mut self) -> Option<Block> {
        self.remove(self.nodes[END as usize].by_age.newer)
    }

    /// The sizes of all blocks, oldest first.
    pub fn sizes(&self) -> impl Iterator<Item = usize> {
        let next = |index: &u32| {
            Some(self.nodes[*index as usize].by_age.newer).filter(|&next| next != END)
        };
        std::iter::successors(next(&END), next).map(|index| self.nodes[index as usize].block.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::kernel::random_bits;

    #[test]
    fn size_classes_are_numbered_without_gaps_and_waste_at_most_a_sixteenth() {
        let classes = std::iter::successors(size_class(1), |class| size_class(class + 1));
        assert!(classes.map(class_index).eq(0..CLASSES));
        for bytes in SMALLEST_BYTES..100_000 {
            assert!((bytes..=bytes + bytes / 16).contains(&size_class(bytes).unwrap()));
        }
        assert_eq!(size_class(usize::MAX), None);
    }

    #[test]
    fn it_behaves_as_a_list_that_is_searched() {
        let (mut free_list, mut list) = (FreeList::default(), Vec::<Block>::new());
        for step in 0..20_000 {
            let (bits, address) = (random_bits(0, step), Address(step));
            let bytes = 64 * (1 + (bits >> 8) as usize % 9);
            let (taken, position) = match bits % 4 {
                0 => (free_list.take_oldest(), (!list.is_empty()).then_some(0)),
                1 => (
                    free_list.take_newest(bytes),
                    list.iter().rposition(|block| block.bytes == bytes),
                ),
                _ => {
                    free_list.add(Block { address, bytes });
                    list.push(Block { address, bytes });
                    continue;
                }
            };
            assert_eq!(
                taken.map(|block| block.address),
                position.map(|at| list.remove(at).address)
            );
            assert!(
                free_list.sizes().eq(list.iter().map(|block| block.bytes))
                    && free_list.len() == list.len()
            );
        }
    }
}
