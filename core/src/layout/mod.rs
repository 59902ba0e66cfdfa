//! Where a tensor's elements are: meshes, placements, specs, and the plan for redistributing
//! between two layouts. Nothing here touches data.

mod axes;
mod grid;
mod placement;
mod plan;
mod spec;

pub(crate) use axes::{Layout, SplitOrder};
pub(crate) use grid::{Grid, MAX_AXES};
pub use placement::Placement;
pub(crate) use placement::{Region, chunk, runs};
pub(crate) use plan::{Step, plan};
pub(crate) use spec::{Meta, Spec, SpecData, SpecTable};
