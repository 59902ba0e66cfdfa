//! What a Python process holds, how that grows with the steps, and why.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Growth, Held, Measured, Trend};
use crate::base::figures::{amount, bytes};

/// One count of a Python process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Account {
    /// Live `DTensorSpec`s.
    Specs,
    /// References to them.
    SpecReferences,
    /// Tensors that have a Python object.
    Tensors,
    /// Blocks of Python's allocator.
    PythonBlocks,
    /// The bytes of Python's objects.
    Python,
    /// The bytes of tensors in ordinary host memory.
    CpuTensors,
    /// The bytes of tensors in pinned host memory.
    PinnedTensors,
    /// The bytes of tensors on the GPU.
    DeviceTensors,
    /// The bytes that malloc has handed out, beyond those above.
    Malloc,
    /// The bytes that were freed, and that malloc keeps.
    MallocRetained,
    /// The resident bytes that no other account explains.
    Unexplained,
    /// The resident bytes.
    Resident,
}

impl Account {
    /// What it counts.
    pub fn name(self) -> &'static str {
        match self {
            Self::Specs => "specs",
            Self::SpecReferences => "spec references",
            Self::Tensors => "tensors",
            Self::PythonBlocks => "Python blocks",
            Self::Python => "Python objects",
            Self::CpuTensors => "CPU tensors",
            Self::PinnedTensors => "pinned tensors",
            Self::DeviceTensors => "device tensors",
            Self::Malloc => "malloc in use",
            Self::MallocRetained => "malloc retained",
            Self::Unexplained => "unexplained memory",
            Self::Resident => "resident memory",
        }
    }

    /// Whether it is in bytes.
    pub fn is_size(self) -> bool {
        self >= Self::Python
    }

    /// So much of it, with a unit if it has one.
    pub(crate) fn figure(self, value: f64) -> String {
        if self.is_size() { bytes(value) } else { amount(value) }
    }

    /// So much of it, with its name.
    pub(crate) fn phrase(self, value: f64) -> String {
        match self.figure(value) {
            size if self.is_size() => format!("{size} of {}", self.name()),
            one if one == "1" => format!("1 {}", self.name().trim_end_matches('s')),
            count => format!("{count} {}", self.name()),
        }
    }

    /// A rise that allocators and interpreters make by themselves.
    fn noise(self) -> i64 {
        match self {
            Self::Specs | Self::SpecReferences | Self::Tensors => 0,
            Self::CpuTensors | Self::PinnedTensors | Self::DeviceTensors => 0,
            Self::PythonBlocks => 256,
            Self::Python => 2 << 10,
            Self::Malloc => 128 << 10,
            Self::MallocRetained | Self::Unexplained | Self::Resident => 4 << 20,
        }
    }
}

/// The accounts of a process at one moment.
pub(crate) type Counts = BTreeMap<Account, i64>;

/// The accounts of a Python process over its steps. Rates are per step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PythonMemory {
    /// The steps that had run at each sample.
    pub steps: Vec<u64>,
    /// Those that were counted.
    pub accounts: Vec<Balance>,
    /// The types whose objects became more.
    pub types: Vec<Rate>,
    /// The containers that became longer, by the names that lead to them.
    pub holders: Vec<Rate>,
    /// The types whose objects gained references that no Python object holds.
    pub native_references: Vec<Rate>,
}

/// One account over the steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Balance {
    /// What is counted.
    pub account: Account,
    /// One for each of [`PythonMemory::steps`].
    pub values: Vec<i64>,
    /// Its course after the warm-up.
    pub trend: Trend,
    /// How fast it rose at the end, or 0 if it is flat.
    pub per_step: f64,
}

/// Something that grew.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rate {
    /// What it is.
    pub name: String,
    /// How fast.
    pub per_step: f64,
}

impl PythonMemory {
    /// Judges samples, each with the steps that had run.
    pub(crate) fn of(samples: &[(u64, Counts)]) -> Self {
        let steps: Vec<_> = samples.iter().map(|(step, _)| *step).collect();
        let balance = |&account: &Account| {
            let value = |(_, counts): &(_, Counts)| counts.get(&account).copied().unwrap_or(0);
            let values: Vec<_> = samples.iter().map(value).collect();
            let (trend, per_step) = Trend::of(&steps, &values, account.noise());
            Balance { account, values, trend, per_step }
        };
        let counted = samples.last().into_iter().flat_map(|(_, counts)| counts.keys());
        Self { accounts: counted.map(balance).collect(), steps, ..Self::default() }
    }

    pub(crate) fn balance(&self, account: Account) -> Option<&Balance> {
        self.accounts.iter().find(|balance| balance.account == account)
    }

    /// The accounts that grow without slowing, the most telling first.
    pub(crate) fn growing(&self) -> impl Iterator<Item = &Balance> {
        self.accounts.iter().filter(|balance| balance.trend == Trend::Growing)
    }

    /// 0 unless it grows without slowing.
    pub(crate) fn rate(&self, account: Account) -> f64 {
        self.growing().find(|each| each.account == account).map_or(0.0, |each| each.per_step)
    }

    /// Such as `80 specs, 400 spec references`.
    pub(crate) fn growth_phrase(&self) -> Option<String> {
        let phrases: Vec<_> = self.growing().map(|it| it.account.phrase(it.per_step)).collect();
        (!phrases.is_empty()).then(|| phrases.join(", "))
    }

    /// What a reader should know of the growth, apart from its rates and sites.
    pub(crate) fn remarks(&self) -> Vec<String> {
        let is_flat = |balance: &Balance| balance.trend == Trend::Flat;
        let hides = self.balance(Account::Specs).is_some_and(is_flat)
            && self.rate(Account::SpecReferences) > 0.0;
        let hidden = hides.then(|| "the specs are flat while references to them grow".to_owned());
        let held = self.holders.iter().map(|Rate { name, per_step }| {
            format!("{} more per step held by {name}", amount(*per_step))
        });
        let native = (!self.native_references.is_empty()).then(|| {
            let references = list(&self.native_references, "to ");
            format!("held from native code, by references per step: {references}")
        });
        let types = (!self.types.is_empty())
            .then(|| format!("objects per step: {}", list(&self.types, "")));
        hidden.into_iter().chain(types).chain(held).chain(native).collect()
    }

    /// As the figures of a loop. `heap_bytes` is their growth per step.
    pub(crate) fn measured(self, heap_bytes: f64) -> Measured {
        let held = |account| {
            let last = self.balance(account).and_then(|balance| balance.values.last());
            Held { live: last.map_or(0, |&live| live.max(0) as usize), bound: 0 }
        };
        let growth = Growth {
            specs: self.rate(Account::Specs),
            spec_references: self.rate(Account::SpecReferences),
            heap_bytes: Some(heap_bytes),
            ..Growth::default()
        };
        Measured {
            steps: self.steps.last().copied().unwrap_or(0),
            growth_per_step: self
                .accounts
                .iter()
                .any(|it| it.trend != Trend::Unknown)
                .then_some(growth),
            specs: held(Account::Specs),
            spec_references: held(Account::SpecReferences),
            python: Some(self),
            ..Measured::default()
        }
    }
}

fn list(rates: &[Rate], link: &str) -> String {
    let item = |rate: &Rate| format!("{} {link}{}", amount(rate.per_step), rate.name);
    rates.iter().map(item).collect::<Vec<_>>().join(", ")
}
