//! The autograd graphs that a program holds, with one node for each statement.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use super::storages::Storages;
use super::{NetId, StorageId};
use crate::census::Footprint;

/// Identifies an autograd node. Ids increase over time, so a node's parents have smaller ids.
pub(crate) type NodeId = u64;

/// One `forward` of a net.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ForwardPass {
    pub net: NetId,
    /// The net's `version` when the forward ran.
    pub version: u64,
    /// The layers that ran.
    pub layers: Vec<usize>,
    pub input_requires_grad: bool,
}

/// The autograd state that one statement recorded, which lives until a backward frees it.
#[derive(Clone, Debug, Default)]
pub(crate) struct History {
    pub parents: Vec<NodeId>,
    /// The storages that are saved for the backward.
    pub saved: Vec<StorageId>,
    /// The earliest loop step of this node and its ancestors.
    pub since_step: Option<u64>,
    pub pass: Option<ForwardPass>,
    /// The size of the largest buffer that the statement touches.
    pub largest_bytes: usize,
    pub footprint: Footprint,
    /// Whether the result may be the operand itself, as after a `to` that changes nothing.
    pub is_alias: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Node {
    /// A leaf. Once it has a gradient, `gradient_bytes` bounds the size of that gradient's buffer.
    Leaf {
        gradient_bytes: Option<usize>,
    },
    Live(History),
    /// A node that a backward has run through. An alias still holds its parent.
    Freed {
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
            Self::Freed { alias_of } => alias_of.as_slice(),
        }
    }
}

/// The live autograd nodes, each with a count of the names and child nodes that refer to it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Graph {
    nodes: BTreeMap<NodeId, (Node, usize)>,
    totals: Totals,
    /// The nodes that the last instruction dropped or freed.
    pub retired: Vec<NodeId>,
}

/// Running totals over all nodes, so that no statement has to scan the graph.
#[derive(Clone, Debug, Default)]
struct Totals {
    footprint: Footprint,
    saved: Storages,
}

impl Totals {
    fn add(&mut self, node: &Node) {
        self.footprint = self.footprint + Footprint::of_node(node);
        self.saved.add(node.saved());
    }

    fn remove(&mut self, node: &Node) {
        self.footprint = self.footprint - Footprint::of_node(node);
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
    pub fn footprint(&self) -> Footprint {
        self.totals.footprint
    }

    pub fn has_saved(&self, storage: StorageId) -> bool {
        self.totals.saved.contains(storage)
    }

    /// Whether anything but its own name refers to the node.
    pub fn is_shared(&self, id: NodeId) -> bool {
        self.nodes[&id].1 > 1
    }

    pub fn passes(&self) -> impl Iterator<Item = &ForwardPass> {
        self.nodes.values().filter_map(|(node, _)| node.history()?.pass.as_ref())
    }

    /// Adds a node with one reference, that of the name being assigned.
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

    /// Gives the leaves in `reached` a gradient, and frees the other nodes. A leaf's gradient may be a view of
    /// any buffer that the backward passed through, including the initial gradient of `seed_bytes`.
    pub fn run_backward(&mut self, reached: &[NodeId], seed_bytes: usize) {
        let histories = reached.iter().filter_map(|&id| self[id].history());
        let largest_bytes =
            histories.fold(seed_bytes, |bytes, history| bytes.max(history.largest_bytes));
        let mut released = Vec::new();
        for &id in reached {
            let freed = match &self[id] {
                Node::Leaf { gradient_bytes } => {
                    Node::Leaf { gradient_bytes: Some(largest_bytes).max(*gradient_bytes) }
                }
                node if node.history().is_some_and(|history| history.is_alias) => {
                    Node::Freed { alias_of: node.parents().first().copied() }
                }
                node => {
                    released.extend_from_slice(node.parents());
                    Node::Freed { alias_of: None }
                }
            };
            self.totals.add(&freed);
            let old = std::mem::replace(&mut self.entry(id).0, freed);
            self.totals.remove(&old);
            self.retired.extend(old.history().map(|_| id));
        }
        released.into_iter().for_each(|id| self.release(id));
    }

    fn entry(&mut self, id: NodeId) -> &mut (Node, usize) {
        self.nodes.get_mut(&id).expect("a node lives as long as something holds it")
    }
}
