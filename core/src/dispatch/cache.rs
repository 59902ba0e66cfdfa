//! Remembers sharding decisions, up to a limit.

use std::any::TypeId;
use std::hash::{Hash, Hasher};
use std::rc::Rc;

use hashlink::LinkedHashMap;
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use super::rule::Primitive;
use crate::layout::Spec;

/// How one call is sharded.
pub(crate) struct Decision {
    /// The key names these specs by id, so they must stay alive for it to be found again.
    pub given: SmallVec<[Spec; 3]>,
    pub needed: SmallVec<[Spec; 3]>,
    pub output: Spec,
}

/// Every word that an op hashes, then the ids of its inputs' specs. It compares exactly, so no two
/// calls can collide.
#[derive(Default, PartialEq, Eq, Hash)]
pub(super) struct Key(SmallVec<[u64; 14]>);

impl Hasher for Key {
    fn write(&mut self, bytes: &[u8]) {
        for chunk in bytes.chunks(8) {
            let mut word = [0; 8];
            word[..chunk.len()].copy_from_slice(chunk);
            self.0.push(u64::from_ne_bytes(word));
        }
    }

    fn finish(&self) -> u64 {
        self.0.len() as u64
    }
}

impl Key {
    pub fn new<P: Primitive>(op: &P, inputs: &[&Spec]) -> Self {
        let mut key = Self::default();
        (TypeId::of::<P>(), op, inputs.len()).hash(&mut key);
        key.0.extend(inputs.iter().map(|spec| spec.id()));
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
            key.0[..key.0.len() - decision.given.len()].hash(hasher);
            decision.given.iter().for_each(|spec| (**spec).hash(hasher));
        }
    }
}
