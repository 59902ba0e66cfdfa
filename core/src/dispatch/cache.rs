//! The sharding propagation cache: an LRU cache of sharding decisions.

use std::any::TypeId;
use std::hash::{BuildHasher, Hash, Hasher};
use std::rc::Rc;

use hashlink::LinkedHashMap;
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use super::rule::Primitive;
use crate::layout::Spec;

/// How one call is sharded.
pub(crate) struct Decision {
    /// The inputs' specs. The key names them by id, so they must stay alive for the entry to be
    /// found again.
    pub given: SmallVec<[Spec; 3]>,
    pub needed: SmallVec<[Spec; 3]>,
    pub output: Spec,
    /// Whether an input must be redistributed.
    pub moves: bool,
}

/// Every word that an op hashes, then the ids of its inputs' specs. Keys are compared word for
/// word, so no two calls can collide.
#[derive(Default, PartialEq, Eq)]
pub(crate) struct Key {
    digest: u64,
    words: SmallVec<[u64; 12]>,
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.digest);
    }
}

impl Hasher for Key {
    fn write(&mut self, bytes: &[u8]) {
        let (words, rest) = bytes.as_chunks();
        words.iter().for_each(|&word| self.write_u64(u64::from_le_bytes(word)));
        if !rest.is_empty() {
            self.write_u64(rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)));
        }
    }

    #[inline]
    fn write_u32(&mut self, word: u32) {
        self.write_u64(word.into());
    }

    #[inline]
    fn write_usize(&mut self, word: usize) {
        self.write_u64(word as u64);
    }

    #[inline]
    fn write_u64(&mut self, word: u64) {
        self.digest = FxBuildHasher.hash_one(self.digest ^ word);
        self.words.push(word);
    }

    fn finish(&self) -> u64 {
        self.digest
    }
}

impl Key {
    /// The op's part of a key.
    #[inline]
    pub fn of<P: Primitive + Hash + 'static>(op: &P, inputs: usize) -> Self {
        let mut key = Self::default();
        (TypeId::of::<P>(), op, inputs).hash(&mut key);
        key
    }
}

pub(super) struct Cache {
    /// Least recently used first.
    entries: LinkedHashMap<Key, Rc<Decision>, FxBuildHasher>,
    capacity: usize,
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        Self { entries: LinkedHashMap::default(), capacity }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&mut self, key: &Key) -> Option<Rc<Decision>> {
        self.entries.to_back(key).cloned()
    }

    /// Adds an entry without making room for it.
    pub fn insert(&mut self, key: Key, decision: Rc<Decision>) {
        self.entries.insert(key, decision);
    }

    pub fn evict(&mut self) {
        while self.entries.len() > self.capacity {
            self.entries.pop_front();
        }
    }

    pub fn clear(&mut self) {
        self.entries = LinkedHashMap::default();
    }

    /// Hashes the entries in their order of use, by what their specs say rather than by their ids.
    pub fn fingerprint(&self, hasher: &mut impl Hasher) {
        for (key, decision) in &self.entries {
            key.words[..key.words.len() - decision.given.len()].hash(hasher);
            decision.given.iter().for_each(|spec| (**spec).hash(hasher));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    /// A poor hash gives right answers, but makes every lookup walk the cache.
    #[test]
    fn keys_that_differ_in_one_spec_hash_apart() {
        let hash = |ids: [u64; 2]| {
            let mut key = Key::default();
            ids.into_iter().for_each(|id| key.write_u64(id));
            FxBuildHasher.hash_one(key)
        };
        let hashes: HashSet<u64> = (0..64 * 64).map(|pair| hash([pair / 64, pair % 64])).collect();
        assert_eq!(hashes.len(), 64 * 64);
    }
}
