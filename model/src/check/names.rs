//! What the names hold, with the totals that would otherwise take a pass over them per statement.

use std::collections::{BTreeMap, BTreeSet};

use super::storages::Storages;
use super::{Entity, StorageId, TensorInfo};
use crate::Name;
use crate::census::Holding;

#[derive(Clone, Debug, Default)]
pub(crate) struct Names {
    entities: BTreeMap<Name, Entity>,
    /// Those that hold a net or an optimizer.
    trainers: BTreeSet<Name>,
    own_storages: Storages,
    viewed_storages: Storages,
    tensors_holding: Holding,
}

impl Names {
    pub fn iter(&self) -> impl Iterator<Item = (&Name, &Entity)> {
        self.entities.iter()
    }

    /// The nets and the optimizers.
    pub fn trainers(&self) -> impl Iterator<Item = (&Name, &Entity)> {
        self.trainers.iter().map(|name| (name, &self.entities[name]))
    }

    pub fn get(&self, name: &str) -> Option<&Entity> {
        self.entities.get(name)
    }

    pub fn optimizer_mut(&mut self, name: &str) -> Option<&mut super::Optimizer> {
        let Entity::Optimizer(optimizer) = self.entities.get_mut(name)? else { return None };
        Some(optimizer)
    }

    pub fn tensors_holding(&self) -> Holding {
        self.tensors_holding
    }

    pub fn has_tensor(&self, storage: StorageId) -> bool {
        self.own_storages.contains(storage)
    }

    pub fn has_view_of(&self, storage: StorageId) -> bool {
        self.viewed_storages.contains(storage)
    }

    /// Gives what the name held before.
    pub fn insert(&mut self, name: &Name, entity: Entity) -> Option<Entity> {
        let old = self.remove(name);
        if let Entity::Tensor(info @ TensorInfo { storage, bases, .. }) = &entity {
            self.own_storages.add(&[*storage]);
            self.viewed_storages.add(bases);
            self.tensors_holding = self.tensors_holding + Holding::of_tensor(info);
        } else {
            self.trainers.insert(name.clone());
        }
        self.entities.insert(name.clone(), entity);
        old
    }

    pub fn remove(&mut self, name: &str) -> Option<Entity> {
        let entity = self.entities.remove(name)?;
        if let Entity::Tensor(info @ TensorInfo { storage, bases, .. }) = &entity {
            self.own_storages.remove(&[*storage]);
            self.viewed_storages.remove(bases);
            self.tensors_holding = self.tensors_holding - Holding::of_tensor(info);
        } else {
            self.trainers.remove(name);
        }
        Some(entity)
    }
}
