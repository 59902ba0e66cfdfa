//! Tensors that record how they were computed, and the backward pass.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::sharded::Sharded;

/// Turns the gradient of an op's result into that of one operand.
pub type Formula = Box<dyn FnOnce(Rc<Sharded>) -> Rc<Sharded>>;

#[derive(Clone)]
pub struct Tensor {
    pub value: Rc<Sharded>,
    /// `None` if it requires no gradient.
    node: Option<Rc<Node>>,
}

#[derive(Default)]
struct Node {
    /// The length of the longest path to a leaf, which is 0 for a leaf.
    depth: usize,
    /// The backward pass takes them, and so frees what they have saved.
    inputs: RefCell<Vec<(Rc<Node>, Formula)>>,
    /// Only a leaf keeps one.
    gradient: RefCell<Option<Rc<Sharded>>>,
}

fn accumulate(total: &mut Option<Rc<Sharded>>, term: Rc<Sharded>) {
    *total = Some(total.as_ref().map_or(Rc::clone(&term), |total| total.zip(&term, |a, b| a + b)));
}

impl Tensor {
    pub fn leaf(value: Rc<Sharded>, requires_grad: bool) -> Self {
        Self { value, node: requires_grad.then(Rc::default) }
    }

    /// The result of an op, with the formula for each of its operands.
    pub fn result<const N: usize>(value: Rc<Sharded>, operands: [(&Self, Formula); N]) -> Self {
        let inputs = operands
            .into_iter()
            .filter_map(|(operand, formula)| Some((operand.node.clone()?, formula)));
        let inputs: Vec<_> = inputs.collect();
        let depth = inputs.iter().map(|(node, _)| node.depth + 1).max();
        let node = depth
            .map(|depth| Rc::new(Node { depth, inputs: RefCell::new(inputs), ..Node::default() }));
        Self { value, node }
    }

    pub fn gradient(&self) -> Option<Rc<Sharded>> {
        self.node.as_ref()?.gradient.borrow().clone()
    }

    pub fn backward(&self, gradient: Rc<Sharded>) {
        // The deepest node comes first, so each has its whole gradient when its turn comes.
        let key = |node: &Rc<Node>| (Reverse(node.depth), Rc::as_ptr(node));
        let root =
            self.node.iter().map(|node| (key(node), (Rc::clone(node), Some(Rc::clone(&gradient)))));
        let mut pending: BTreeMap<_, _> = root.collect();
        while let Some((_, (node, Some(gradient)))) = pending.pop_first() {
            for (input, formula) in node.inputs.take() {
                let (_, total) = pending.entry(key(&input)).or_insert((input, None));
                accumulate(total, formula(Rc::clone(&gradient)));
            }
            if node.depth == 0 {
                accumulate(&mut node.gradient.borrow_mut(), gradient);
            }
        }
    }
}
