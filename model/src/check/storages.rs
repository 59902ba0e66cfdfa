//! Tells one tensor's memory from another's.

pub(crate) type StorageId = u64;

/// A multiset. Ids rise with time, so a sorted list mostly changes near its end.
#[derive(Clone, Debug, Default)]
pub(crate) struct Storages(Vec<StorageId>);

impl Storages {
    pub fn contains(&self, id: StorageId) -> bool {
        self.0.binary_search(&id).is_ok()
    }

    pub fn add(&mut self, ids: &[StorageId]) {
        for &id in ids {
            self.0.insert(self.end_of(id), id);
        }
    }

    /// They were added before.
    pub fn remove(&mut self, ids: &[StorageId]) {
        for &id in ids {
            let removed = self.0.remove(self.end_of(id) - 1);
            debug_assert_eq!(removed, id);
        }
    }

    fn end_of(&self, id: StorageId) -> usize {
        self.0.partition_point(|&other| other <= id)
    }
}
