//! Runs an op on distributed tensors: finds how to shard it, moves the inputs there, and computes
//! this rank's part.

mod cache;
mod propagate;
mod redistribute;
pub(crate) mod rule;

use std::cell::RefCell;
use std::hash::Hasher;
use std::rc::Rc;

use smallvec::SmallVec;

pub(crate) use cache::Key;
use cache::{Cache, Decision};
use propagate::Sharding;
pub(crate) use redistribute::redistribute;
use rule::{Function, LocalCall, Primitive, Rule};

use crate::comm::Link;
use crate::device::{Array, MAX_DIMS};
use crate::fault::{Fault, Faults};
use crate::layout::{Layout, Meta, Region, Spec, SpecData, SpecTable};
use crate::{Census, Error, Limits, Result};

pub(crate) struct Dispatcher {
    pub specs: Rc<SpecTable>,
    pub link: Link,
    cache: RefCell<Cache>,
    faults: Faults,
    /// The dispatches so far, for the fault that leaks on every hundredth.
    #[cfg(feature = "faults")]
    dispatches: std::cell::Cell<u64>,
}

fn invalid(op: &dyn Primitive, inputs: &[&Meta], reason: &str) -> Error {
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

#[inline(always)]
fn checked_rule(op: &dyn Primitive, inputs: &[&Meta]) -> Result<Rule> {
    let rule = op.rule(inputs).map_err(|reason| invalid(op, inputs, &reason))?;
    check_shape(&rule.shape).map_err(|reason| invalid(op, inputs, &reason))?;
    Ok(rule)
}

impl Dispatcher {
    pub fn new(link: Link, limits: &Limits, faults: Faults) -> Self {
        let cache = RefCell::new(Cache::new(limits.cache_entries));
        Self {
            specs: Rc::default(),
            link,
            cache,
            faults,
            #[cfg(feature = "faults")]
            dispatches: 0.into(),
        }
    }

    /// Runs `op` on inputs with the given metadata and local data. `key` comes from [`Key::of`].
    #[inline(always)]
    pub fn call(
        &self,
        (op, key): (&dyn Function, &mut Key),
        metas: &[&Meta],
        inputs: &[&Array],
    ) -> Result<(Meta, Array)> {
        if metas.iter().all(|meta| meta.spec().is_none()) {
            let Rule { shape, dtype, .. } = checked_rule(op, metas)?;
            let call = LocalCall { inputs, specs: &[], output: &Region::whole(&shape), dtype };
            return Ok((Meta::plain(&shape, dtype), op.run(&call)?));
        }
        let decision = self.decide((op, key), metas)?;
        let Decision { needed: specs, output, .. } = &*decision;
        let call = LocalCall { inputs, specs, output: output.region(), dtype: output.dtype };
        let local =
            if decision.moves { self.run_moved(op, &decision, call) } else { op.run(&call) }?;
        debug_assert_eq!(
            (local.shape(), local.dtype()),
            (&output.region().shape[..], output.dtype)
        );
        Ok((Meta::Distributed(output.clone()), local))
    }

    #[inline(never)]
    fn run_moved(
        &self,
        op: &dyn Function,
        decision: &Decision,
        call: LocalCall<'_>,
    ) -> Result<Array> {
        let mut moved: SmallVec<[Array; 3]> = call.inputs.iter().copied().cloned().collect();
        self.align(decision, &mut moved)?;
        op.run(&LocalCall { inputs: &moved.iter().collect::<SmallVec<[_; 3]>>(), ..call })
    }

    /// Redistributes `inputs` to suit a decision.
    pub fn align(&self, decision: &Decision, inputs: &mut [Array]) -> Result<()> {
        for ((input, given), needed) in inputs.iter_mut().zip(&decision.given).zip(&decision.needed)
        {
            if given.id() != needed.id() {
                *input = redistribute(&self.link, input.clone(), given, needed.layout)?;
            }
        }
        Ok(())
    }

    /// A plain scalar is the same on every rank, so it counts as replicated.
    fn scalar_spec(&self, mesh_of: &Spec, scalar: &Meta) -> Spec {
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

    /// Decides how to shard `op`. At least one input must be distributed.
    pub fn decide(
        &self,
        (op, key): (&dyn Primitive, &mut Key),
        metas: &[&Meta],
    ) -> Result<Rc<Decision>> {
        #[cfg(feature = "faults")]
        if self.faults.has(Fault::SlowHeapLeak)
            && self.dispatches.replace(self.dispatches.get() + 1) % 100 == 99
        {
            std::hint::black_box(Box::leak(Box::new(0u64)));
        }
        let fail = |reason| invalid(op, metas, reason);
        let first = metas.iter().find_map(|meta| meta.spec()).ok_or_else(|| fail("no mesh"))?;
        let mut scalars = SmallVec::<[Spec; 2]>::new();
        for meta in metas {
            match meta {
                Meta::Distributed(spec) if spec.shares_mesh(first) => key.write_u64(spec.id()),
                Meta::Distributed(_) => return Err(fail("the tensors are on different meshes")),
                Meta::Plain(_) if meta.shape().is_empty() => {
                    let spec = self.scalar_spec(first, meta);
                    key.write_u64(spec.id());
                    scalars.push(spec);
                }
                Meta::Plain(_) => {
                    return Err(fail("only a 0-d plain tensor can join distributed ones"));
                }
            }
        }
        let known = self.cache.borrow_mut().get(key);
        known.map_or_else(|| self.derive((op, key), metas, &scalars), Ok)
    }

    /// Propagates shardings on a cache miss, and caches the decision. `scalars` are the specs of
    /// the plain inputs.
    #[inline(never)]
    fn derive(
        &self,
        (op, key): (&dyn Primitive, &mut Key),
        metas: &[&Meta],
        scalars: &[Spec],
    ) -> Result<Rc<Decision>> {
        let mut scalars = scalars.iter();
        let (mut given, mut needed) = (SmallVec::<[Spec; 3]>::new(), SmallVec::new());
        for meta in metas {
            given.push(meta.spec().or_else(|| scalars.next()).expect("a scalar's spec").clone());
        }
        let rule = checked_rule(op, metas)?;
        let (sharding, mut moves) = (Sharding::choose(&rule, &given), false);
        for (index, spec) in given.iter().enumerate() {
            let layout = sharding.input(index);
            moves |= layout != spec.layout;
            needed.push(spec.with_layout(layout));
        }
        let output = SpecData::new(given[0].grid, &rule.shape, rule.dtype, sharding.output());
        let decision =
            Rc::new(Decision { output: self.specs.intern(output), given, needed, moves });
        let mut cache = self.cache.borrow_mut();
        cache.insert(std::mem::take(key), Rc::clone(&decision));
        let skips_eviction = self.faults.has(Fault::UnboundedCache)
            || (self.faults.has(Fault::ScalarKeyLeak) && op.has_number());
        if !skips_eviction {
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
    }

    pub fn fingerprint(&self, hasher: &mut impl Hasher) {
        self.specs.fingerprint(hasher);
        self.cache.borrow().fingerprint(hasher);
    }
}
