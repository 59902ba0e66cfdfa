//! Runs an op on distributed tensors: finds how to shard it, moves the inputs there, and computes
//! this rank's part.

mod cache;
mod propagate;
mod redistribute;
pub(crate) mod rule;

use std::cell::{Cell, RefCell};
use std::hash::Hasher;
use std::rc::Rc;

use smallvec::SmallVec;

use cache::{Cache, Decision, Key};
pub(crate) use redistribute::redistribute;
use rule::{Function, Primitive, Rule, Site};

use crate::comm::Link;
use crate::device::{Array, MAX_DIMS};
use crate::fault::{Fault, Faults};
use crate::layout::{Form, Layout, Region, Spec, SpecData, SpecTable};
use crate::{Census, Error, Limits, Result};

pub(crate) type Forms<'a> = SmallVec<[&'a Form; 5]>;
pub(crate) type Arrays = SmallVec<[Array; 3]>;

pub(crate) struct Dispatcher {
    pub specs: Rc<SpecTable>,
    pub link: Link,
    cache: RefCell<Cache>,
    faults: Faults,
    calls: Cell<u64>,
}

fn invalid(op: &impl Primitive, inputs: &[&Form], reason: &str) -> Error {
    let inputs: Vec<String> = inputs.iter().map(ToString::to_string).collect();
    Error::invalid(op.name(), format_args!("{reason}, given {}", inputs.join(" and ")))
}

/// Checks that a tensor of `shape` can exist: kernels index it with `isize`s.
pub(crate) fn check_shape(shape: &[usize]) -> Result<(), String> {
    if shape.len() >= MAX_DIMS {
        return Err(format!("a tensor has at most {} dimensions", MAX_DIMS - 1));
    }
    let elements = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
    let fits = elements.is_some_and(|elements| elements <= isize::MAX as usize >> 16);
    if fits { Ok(()) } else { Err(format!("a shape of {shape:?} is too large")) }
}

fn checked_rule(op: &impl Primitive, inputs: &[&Form]) -> Result<Rule> {
    let rule = op.rule(inputs).and_then(|rule| check_shape(&rule.shape).map(|()| rule));
    rule.map_err(|reason| invalid(op, inputs, &reason))
}

impl Dispatcher {
    pub fn new(link: Link, limits: &Limits, faults: Faults) -> Self {
        let cache = RefCell::new(Cache::new(limits.cache_entries));
        Self { specs: Rc::default(), link, cache, faults, calls: Cell::new(0) }
    }

    /// Runs `op` on inputs of the given forms and local data.
    pub fn call(
        &self,
        op: &impl Function,
        forms: &[&Form],
        mut inputs: Arrays,
    ) -> Result<(Form, Array)> {
        if forms.iter().all(|form| form.spec().is_none()) {
            let Rule { shape, dtype, .. } = checked_rule(op, forms)?;
            let site = Site { inputs: &inputs, specs: &[], output: &Region::whole(&shape), dtype };
            return Ok((Form::Plain(shape, dtype), op.run(&site)?));
        }
        let decision = self.align(op, forms, &mut inputs)?;
        let Decision { needed: specs, output, .. } = &*decision;
        let local =
            op.run(&Site { inputs: &inputs, specs, output: output.region(), dtype: output.dtype })?;
        debug_assert_eq!(
            (local.shape(), local.dtype()),
            (&output.region().shape[..], output.dtype)
        );
        Ok((Form::Distributed(output.clone()), local))
    }

    /// Decides how to shard `op`, and redistributes `inputs` to suit. One or more are distributed.
    pub fn align(
        &self,
        op: &impl Primitive,
        forms: &[&Form],
        inputs: &mut [Array],
    ) -> Result<Rc<Decision>> {
        if self.faults.has(Fault::SlowHeapLeak)
            && self.calls.replace(self.calls.get() + 1) % 100 == 99
        {
            std::hint::black_box(Box::leak(Box::new(0u64)));
        }
        let decision = self.decide(op, forms)?;
        for ((input, given), needed) in inputs.iter_mut().zip(&decision.given).zip(&decision.needed)
        {
            if given.id() != needed.id() {
                *input = redistribute(&self.link, input.clone(), given, needed.layout)?;
            }
        }
        Ok(decision)
    }

    /// A plain scalar is the same on every rank, so it counts as replicated.
    fn scalar_spec(&self, mesh_of: &Spec, scalar: &Form) -> Spec {
        let data = SpecData::new(mesh_of.grid, &[], scalar.dtype(), Layout::REPLICATED);
        if self.faults.has(Fault::ScalarSpecLeak) {
            std::mem::forget(self.specs.create(data.clone()));
        }
        let spec = self.specs.intern(data);
        if self.faults.has(Fault::SpecReferenceLeak) {
            std::mem::forget(spec.clone());
        }
        spec
    }

    fn decide(&self, op: &impl Primitive, forms: &[&Form]) -> Result<Rc<Decision>> {
        let fail = |reason| invalid(op, forms, reason);
        let first = forms.iter().find_map(|form| form.spec()).ok_or_else(|| fail("no mesh"))?;
        let mut scalars = SmallVec::<[Spec; 2]>::new();
        for form in forms {
            match form {
                Form::Distributed(spec) if spec.shares_mesh(first) => {}
                Form::Distributed(_) => return Err(fail("the tensors are on different meshes")),
                Form::Plain(shape, _) if shape.is_empty() => {
                    scalars.push(self.scalar_spec(first, form))
                }
                Form::Plain(..) => {
                    return Err(fail("only a 0-d plain tensor can join distributed ones"));
                }
            }
        }
        let mut scalars = scalars.iter();
        let specs: SmallVec<[&Spec; 5]> =
            forms.iter().filter_map(|form| form.spec().or_else(|| scalars.next())).collect();

        let key = Key::new(op, &specs);
        if let Some(decision) = self.cache.borrow_mut().get(&key) {
            return Ok(decision);
        }
        let rule = checked_rule(op, forms)?;
        let (needed, output) = propagate::propagate(&rule, &specs);
        let decision = Rc::new(Decision {
            given: specs.iter().copied().cloned().collect(),
            needed: specs
                .iter()
                .zip(needed)
                .map(|(spec, layout)| spec.with_layout(layout))
                .collect(),
            output: self.specs.intern(SpecData::new(first.grid, &rule.shape, rule.dtype, output)),
        });
        let mut cache = self.cache.borrow_mut();
        cache.insert(key, Rc::clone(&decision));
        let hoards = self.faults.has(Fault::UnboundedCache)
            || (self.faults.has(Fault::ScalarKeyLeak) && op.has_number());
        if !hoards {
            cache.evict();
        }
        Ok(decision)
    }

    pub fn clear_cache(&self) {
        self.cache.borrow_mut().clear();
    }

    pub fn count(&self, census: &mut Census) {
        self.specs.count(census);
        census.cache_entries = self.cache.borrow().len();
        census.pending_collectives = self.link.pending();
        census.events = self.link.pending();
    }

    pub fn fingerprint(&self, hasher: &mut impl Hasher) {
        self.specs.fingerprint(hasher);
        self.cache.borrow().fingerprint(hasher);
    }
}
