//! The autograd graphs that a program holds, with one node for each statement.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use super::storages::Storages;
use super::{NetId, StorageId};
use crate::census::Holding;

/// Ids rise with time, so a node's parents have smaller ones.
pub(crate) type NodeId = u64;

/// One `forward` of a net.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pass {
    pub net: NetId,
    /// The net's `version` at the time.
    pub version: u64,
    /// The layers that ran.
    pub layers: Vec<usize>,
    pub input_requires_grad: bool,
}

/// The part of a graph that one statement made, until a backward uses it.
#[derive(Clone, Debug, Default)]
pub(crate) struct History {
    pub parents: Vec<NodeId>,
    /// What its backward may read.
    pub saved: Vec<StorageId>,
    /// The earliest loop step among it and its ancestors.
    pub since_step: Option<u64>,
    pub pass: Option<Pass>,
    /// The largest buffer that it touches.
    pub largest_bytes: usize,
    pub holding: Holding,
    /// Whether its tensor may be its one parent's, as after a `to` that changes nothing.
    pub is_alias: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Node {
    /// With the size of the buffer that its gradient may hold, once it has one.
    Leaf {
        gradient_bytes: Option<usize>,
    },
    Live(History),
    /// An alias still holds its parent.
    Spent {
        alias_of: Option<NodeId>,
    },
}

impl Node {
    pub fn has_grad(&self) -> bool {
        matches!(self, Self::Leaf { gradient_bytes: Some(_) })
    }

    pub fn history(&self) -> Option<&History> {
        if let Self::Live(history) = self { Some(history) } else { None }
    }

    fn saved(&self) -> &[StorageId] {
        self.history().map_or(&[], |history| &history.saved)
    }

    fn parents(&self) -> &[NodeId] {
        match self {
            Self::Leaf { .. } => &[],
            Self::Live(history) => &history.parents,
            Self::Spent { alias_of } => alias_of.as_slice(),
        }
    }
}

/// Each node with the number of names and children that hold it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Graph {
    nodes: BTreeMap<NodeId, (Node, usize)>,
    totals: Totals,
    /// The nodes that the last instruction dropped or used up.
    pub retired: Vec<NodeId>,
}

/// What would otherwise take a pass over the nodes per statement.
#[derive(Clone, Debug, Default)]
struct Totals {
    holding: Holding,
    saved: Storages,
}

impl Totals {
    fn add(&mut self, node: &Node) {
        self.holding = self.holding + Holding::of_node(node);
        self.saved.add(node.saved());
    }

    fn remove(&mut self, node: &Node) {
        self.holding = self.holding - Holding::of_node(node);
        self.saved.remove(node.saved());
    }
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[&id].0
    }
}

impl Graph {
    pub fn holding(&self) -> Holding {
        self.totals.holding
    }

    pub fn has_saved(&self, storage: StorageId) -> bool {
        self.totals.saved.contains(storage)
    }

    pub fn passes(&self) -> impl Iterator<Item = &Pass> {
        self.nodes.values().filter_map(|(node, _)| node.history()?.pass.as_ref())
    }

    /// Adds a node that one name holds.
    pub fn insert(&mut self, id: NodeId, node: Node) {
        for &parent in node.parents() {
            self.entry(parent).1 += 1;
        }
        self.totals.add(&node);
        self.nodes.insert(id, (node, 1));
    }

    pub fn release(&mut self, id: NodeId) {
        let mut released = vec![id];
        while let Some(id) = released.pop() {
            let holders = &mut self.entry(id).1;
            *holders -= 1;
            if *holders == 0
                && let Some((node, _)) = self.nodes.remove(&id)
            {
                released.extend(node.parents());
                self.totals.remove(&node);
                self.retired.push(id);
            }
        }
    }

    /// The nodes that a backward from `root` visits, children before parents.
    pub fn reached_from(&self, root: NodeId) -> Vec<NodeId> {
        let mut frontier = BTreeSet::from([root]);
        let mut reached = Vec::new();
        while let Some(id) = frontier.pop_last() {
            frontier.extend(self[id].parents());
            reached.push(id);
        }
        reached
    }

    /// Gives the leaves among `reached` a gradient, and uses the other nodes up. A gradient may be a
    /// view of any buffer on its way, from the first gradient of `seed_bytes` on.
    pub fn spend(&mut self, reached: &[NodeId], seed_bytes: usize) {
        let histories = reached.iter().filter_map(|&id| self[id].history());
        let largest_bytes =
            histories.fold(seed_bytes, |bytes, history| bytes.max(history.largest_bytes));
        let mut released = Vec::new();
        for &id in reached {
            let spent = match &self[id] {
                Node::Leaf { gradient_bytes } => {
                    Node::Leaf { gradient_bytes: Some(largest_bytes).max(*gradient_bytes) }
                }
                node if node.history().is_some_and(|history| history.is_alias) => {
                    Node::Spent { alias_of: node.parents().first().copied() }
                }
                node => {
                    released.extend_from_slice(node.parents());
                    Node::Spent { alias_of: None }
                }
            };
            self.totals.add(&spent);
            let old = std::mem::replace(&mut self.entry(id).0, spent);
            self.totals.remove(&old);
            self.retired.extend(old.history().map(|_| id));
        }
        released.into_iter().for_each(|id| self.release(id));
    }

    fn entry(&mut self, id: NodeId) -> &mut (Node, usize) {
        self.nodes.get_mut(&id).expect("a node lives as long as something holds it")
    }
}
