//! The program's variables, with running totals so that no statement has to scan them all.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::graph::NodeId;
use super::storages::Storages;
use super::{Entity, StorageId, TensorInfo};
use crate::Name;
use crate::census::Footprint;

#[derive(Clone, Debug, Default)]
pub(crate) struct Names {
    entities: FxHashMap<Name, Entity>,
    /// The keys of `entities`.
    alphabetical: BTreeSet<Name>,
    /// The names that hold a net or an optimizer.
    nets_and_optimizers: BTreeSet<Name>,
    own_storages: Storages,
    viewed_storages: Storages,
    tensor_footprint: Footprint,
    /// Whether a name has ever held a copy of a gradient.
    has_gradients: bool,
}

impl Names {
    pub fn iter(&self) -> impl Iterator<Item = (&Name, &Entity)> {
        self.alphabetical.iter().map(|name| (name, &self.entities[name]))
    }

    pub fn nets_and_optimizers(&self) -> impl Iterator<Item = (&Name, &Entity)> {
        self.nets_and_optimizers.iter().map(|name| (name, &self.entities[name]))
    }

    pub fn get(&self, name: &str) -> Option<&Entity> {
        self.entities.get(name)
    }

    pub fn optimizer_mut(&mut self, name: &str) -> Option<&mut super::Optimizer> {
        let Entity::Optimizer(optimizer) = self.entities.get_mut(name)? else { return None };
        Some(optimizer)
    }

    pub fn tensor_footprint(&self) -> Footprint {
        self.tensor_footprint
    }

    pub fn has_tensor(&self, storage: StorageId) -> bool {
        self.own_storages.contains(storage)
    }

    pub fn has_view_of(&self, storage: StorageId) -> bool {
        self.viewed_storages.contains(storage)
    }

    /// Marks the copies of these leaves' gradients as out of date.
    pub fn mark_stale(&mut self, is_reached: impl Fn(NodeId) -> bool) {
        for entity in self.entities.values_mut().filter(|_| self.has_gradients) {
            if let Entity::Tensor(TensorInfo { sharing, .. }) = entity {
                sharing.is_stale |= sharing.gradient_of.is_some_and(&is_reached);
            }
        }
    }

    /// Assigns a name, and returns what it held before.
    pub fn insert(&mut self, name: &Name, entity: Entity) -> Option<Entity> {
        let is_tensor = matches!(entity, Entity::Tensor(_));
        if let Entity::Tensor(info @ TensorInfo { storage, bases, .. }) = &entity {
            self.has_gradients |= info.sharing.gradient_of.is_some();
            self.own_storages.add(&[*storage]);
            self.viewed_storages.add(bases);
            self.tensor_footprint = self.tensor_footprint + Footprint::of_tensor(info);
        }
        let old = self.entities.insert(name.clone(), entity);
        match &old {
            Some(old) => self.discount(name, old),
            None => _ = self.alphabetical.insert(name.clone()),
        }
        if !is_tensor {
            self.nets_and_optimizers.insert(name.clone());
        }
        old
    }

    pub fn remove(&mut self, name: &str) -> Option<Entity> {
        let entity = self.entities.remove(name)?;
        self.alphabetical.remove(name);
        self.discount(name, &entity);
        Some(entity)
    }

    /// Takes what a name held out of the running totals.
    fn discount(&mut self, name: &str, entity: &Entity) {
        if let Entity::Tensor(info @ TensorInfo { storage, bases, .. }) = entity {
            self.own_storages.remove(&[*storage]);
            self.viewed_storages.remove(bases);
            self.tensor_footprint = self.tensor_footprint - Footprint::of_tensor(info);
        } else {
            self.nets_and_optimizers.remove(name);
        }
    }
}
