//! Lowers the creation of the mesh, and PyTorch's calls that place a tensor on it.

use super::Lowering;
use super::calls::Function;
use super::evaluate::identifier;
use super::facts::Query;
use super::tensors::{PLACEMENTS, set_keyword, tensor_name};
use super::value::{Arguments, CallArgument, Value};
use crate::diagnostic::{Position, Result, problem, require, suggestion};
use crate::{Argument, Axis, DType, Expr, Mesh, Name, Op, Placement, Reduction, RuntimeLimits};

impl<'t> Lowering<'t> {
    pub(super) fn mesh_function(name: &str) -> Option<Function<'t>> {
        Some(match name {
            "mesh" => |this, arguments| {
                let axes =
                    settings(arguments)?.into_iter().map(|(name, size, _)| Axis { name, size });
                let mesh = this.set_mesh(axes.collect())?;
                Ok(this.names.entry("mesh".into()).or_insert(mesh).clone())
            },
            "limits" => Self::set_limits,
            "init_device_mesh" => |this, mut arguments| {
                arguments.required("device_type")?;
                let shape = arguments.required("mesh_shape").and_then(|shape| this.items(shape))?;
                this.device_mesh(shape.iter().map(count).collect::<Result<_>>()?, arguments)
            },
            "DeviceMesh" => |this, mut arguments| {
                arguments.required("device_type")?;
                let ranks = arguments.required("mesh")?;
                let sizes = if ranks.tensor().is_some() {
                    this.reshaped_ranks(&ranks)
                } else {
                    grid(&ranks)
                };
                this.device_mesh(sizes?, arguments)
            },
            "get_world_size" => |this, _| {
                Ok(this
                    .mesh
                    .as_ref()
                    .map_or(Value::environment("`get_world_size()` before the mesh"), |mesh| {
                        mesh.ranks().into()
                    }))
            },
            "distribute_tensor" => Self::distribute,
            "redistribute" => Self::redistribute,
            "from_local" => Self::assemble,
            _ => return None,
        })
    }

    fn set_mesh(&mut self, axes: Vec<Axis>) -> Result<Value> {
        require!(
            self.mesh.is_none() && self.step().is_none(),
            Syntax,
            "a program has one mesh, outside its loop"
        );
        let mesh = Mesh { axes };
        mesh.validate()?;
        self.mesh = Some(mesh);
        self.facts.start_again();
        self.whole_mesh()
    }

    fn device_mesh(&mut self, sizes: Vec<usize>, mut arguments: Arguments) -> Result<Value> {
        let names: Vec<_> = match arguments.optional("mesh_dim_names") {
            Some(names) => self.items(names)?.iter().map(identifier).collect::<Result<_>>()?,
            None => (0..sizes.len()).map(|axis| format!("dim{axis}").into()).collect(),
        };
        arguments.finish()?;
        require!(
            names.len() == sizes.len(),
            Argument,
            "the mesh needs one name for each of {} axes",
            sizes.len()
        );
        self.set_mesh(
            names.into_iter().zip(sizes).map(|(name, size)| Axis { name, size }).collect(),
        )
    }

    /// The shape of a mesh given as `torch.arange(n).reshape(...)`. The statements for that tensor are discarded.
    fn reshaped_ranks(&mut self, ranks: &Value) -> Result<Vec<usize>> {
        let sizes = self.shape(&tensor_name(ranks)?)?.iter().map(count).collect();
        let listed = match &self.statements[self.line_start..] {
            [made, rest @ ..]
                if made.op == Op::Tensor
                    && rest.iter().all(|later| matches!(later.op, Op::Reshape | Op::View)) =>
            {
                made.arguments[0].value.clone().into()
            }
            _ => Value::NONE,
        };
        grid(&listed)?;
        self.drop_line();
        sizes
    }

    fn set_limits(&mut self, arguments: Arguments) -> Result<Value> {
        let is_in_turn = self.mesh.is_some()
            && self.limits.is_none()
            && self.statements.is_empty()
            && self.repeat.is_none();
        require!(is_in_turn, Syntax, "`limits` must come right after `mesh`");
        let mut values = [None; RuntimeLimits::KEYWORDS.len()];
        for (name, count, position) in settings(arguments)? {
            let Some(index) = RuntimeLimits::KEYWORDS.iter().position(|&known| known == &*name)
            else {
                let hint = suggestion(&name, RuntimeLimits::KEYWORDS);
                return Err(problem!(Argument, "there is no limit `{name}`{hint}").at(position));
            };
            if values[index].replace(count).is_some() {
                return Err(problem!(Argument, "`{name}` is given twice").at(position));
            }
        }
        let [cache_entries, pool_buffers, pool_bytes] = values;
        self.limits = Some(RuntimeLimits { cache_entries, pool_buffers, pool_bytes });
        Ok(Value::NONE)
    }

    pub(super) fn axes(&self) -> &[Axis] {
        self.mesh.as_ref().map_or(&[], |mesh| &mesh.axes)
    }

    pub(super) fn whole_mesh(&self) -> Result<Value> {
        require!(self.mesh.is_some(), Syntax, "the mesh must come before this, as in `mesh(dp=2)`");
        Ok(Value::Mesh((0..self.axes().len()).collect()))
    }

    /// The axes of the given mesh or submesh, or all axes if none is given.
    pub(super) fn axes_of(&self, mesh: Option<Value>) -> Result<Vec<usize>> {
        match mesh.map_or_else(|| self.whole_mesh(), Ok)? {
            Value::Mesh(axes) => Ok(axes),
            other => Err(other.is_not("a mesh")),
        }
    }

    fn axis(&self, axes: &[usize], which: &Value) -> Result<usize> {
        let axis = match which.string() {
            Some(name) => Some(self.mesh_so_far().axis(name)?).filter(|axis| axes.contains(axis)),
            None => usize::try_from(which.int()?).ok().and_then(|index| axes.get(index).copied()),
        };
        axis.ok_or_else(|| problem!(Argument, "this mesh has no axis {which}"))
    }

    pub(super) fn submesh(&self, axes: &[usize], names: Value) -> Result<Value> {
        let names = if let Value::List(names, _) = names { names } else { vec![names] };
        let mut chosen = Vec::new();
        for name in &names {
            let axis = identifier(name).and_then(|_| self.axis(axes, name))?;
            require!(!chosen.contains(&axis), Argument, "axis {name} is repeated");
            chosen.push(axis);
        }
        Ok(Value::Mesh(chosen))
    }

    pub(super) fn mesh_attribute(&self, axes: &[usize], name: &str) -> Result<Value> {
        let own = axes.iter().map(|&axis| &self.axes()[axis]);
        Ok(match name {
            "ndim" => axes.len().into(),
            "shape" => Expr::list(own.map(|axis| axis.size)).into(),
            "mesh_dim_names" => Expr::list(own.map(|axis| Expr::Str(axis.name.clone()))).into(),
            "device_type" => Value::environment("a device"),
            _ => return Err(self.has_no(&Value::Mesh(Vec::new()), name)),
        })
    }

    pub(super) fn mesh_method(
        &mut self,
        axes: &[usize],
        name: &str,
        mut arguments: Arguments,
    ) -> Result<Value> {
        if name == "_flatten" {
            return self.flatten(axes);
        }
        let which =
            arguments.optional("mesh_dim").map(|which| self.axis(axes, &which)).transpose()?;
        let axes = which.as_ref().map_or(axes, std::slice::from_ref);
        arguments.finish()?;
        match name {
            "size" => Ok(axes.iter().map(|&axis| self.axes()[axis].size).product::<usize>().into()),
            "get_rank" | "get_local_rank" | "get_coordinate" => Ok(Value::environment("a rank")),
            _ => Err(self.has_no(&Value::Mesh(Vec::new()), name)),
        }
    }

    fn flatten(&mut self, axes: &[usize]) -> Result<Value> {
        let names: Vec<_> = axes.iter().map(|&axis| self.axes()[axis].name.clone()).collect();
        require!(
            self.mesh_so_far().can_flatten(&names),
            Argument,
            "only neighbouring axes can be flattened"
        );
        require!(
            self.flattened.is_empty() || self.flattened == names,
            Syntax,
            "a second flattened mesh is not supported"
        );
        self.flattened = names;
        Ok(Value::environment("a flattened mesh, rather than its axes,"))
    }

    /// Converts `device_mesh` and `placements` to `at`. A tensor on a submesh is replicated on the other axes.
    fn placements(&mut self, arguments: &mut Arguments) -> Result<Value> {
        let axes = self.axes_of(arguments.optional("device_mesh"))?;
        self.uses_submesh |= !axes.iter().copied().eq(0..self.axes().len());
        let given = match arguments.optional("placements") {
            Some(given) => self.items(given)?,
            None => Vec::new(),
        };
        let mut at = vec![Value::from(Placement::<i64>::Replicate); self.axes().len()];
        let (count, wanted) = (given.len(), axes.len());
        require!(
            count == wanted || count == 0,
            Argument,
            "a mesh of {wanted} axes takes as many placements, not {count}"
        );
        axes.into_iter().zip(given).for_each(|(axis, placement)| at[axis] = placement);
        Ok(Value::list(at))
    }

    pub(super) fn place_creation(&mut self, arguments: &mut Arguments) -> Result<()> {
        let is_placing = |given: &mut CallArgument| {
            matches!(given.keyword.as_deref(), Some("device_mesh" | "placements"))
        };
        let mut placing = Arguments(arguments.0.extract_if(.., is_placing).collect());
        if let Some(position) = placing.0.last().map(|given| given.position) {
            let value = self.placements(&mut placing).map_err(|mistake| mistake.at(position))?;
            arguments.0.push(CallArgument { keyword: Some("at".into()), value, position });
        }
        placing.finish()
    }

    fn redistribute(&mut self, mut arguments: Arguments) -> Result<Value> {
        arguments.take("async_op");
        let is_pytorchs = matches!(arguments.positional(1), Some(Value::Mesh(_)))
            || arguments.0.iter().any(|given| {
                matches!(given.keyword.as_deref(), Some("device_mesh" | "placements"))
            });
        if is_pytorchs {
            let (input, at) = (arguments.required("input")?, self.placements(&mut arguments)?);
            arguments = arguments.after(input).with("at", at);
        }
        self.op(Op::Redistribute, arguments)
    }

    fn place(&mut self, tensor: Value, at: Value) -> Result<Value> {
        let placements = at.expr()?;
        let Some(creation) = self.creation(&tensor) else {
            return self.op(Op::Redistribute, Arguments::of([tensor]).with("at", at));
        };
        set_keyword(creation, "at", Some(placements));
        Ok(tensor)
    }

    /// Lowers `distribute_tensor`, whose result is a leaf that requires grad if the given tensor does.
    fn distribute(&mut self, mut arguments: Arguments) -> Result<Value> {
        arguments.take("src_data_rank");
        let (mut tensor, at) = (arguments.required("tensor")?, self.placements(&mut arguments)?);
        arguments.finish()?;
        let name = tensor_name(&tensor)?;
        if self.creation(&tensor).is_some() || !self.holds(&name, Query::RequiresGrad)? {
            return self.place(tensor, at);
        }
        let is_leaf = self.holds(&name, Query::IsLeaf)?;
        require!(is_leaf, Syntax, "`distribute_tensor` takes a leaf; detach the tensor first");
        tensor = self.run(Op::Detach, [tensor])?;
        tensor = self.place(tensor, at)?;
        self.make_leaf(&tensor_name(&tensor)?, &tensor, true).map(|()| tensor)
    }

    /// Lowers `from_local`. A program cannot depend on the rank, so all ranks pass the same tensor, unless it
    /// is from `to_local`.
    fn assemble(&mut self, mut arguments: Arguments) -> Result<Value> {
        let local = arguments
            .positional(0)
            .filter(|_| arguments.0.len() > 1)
            .and_then(Value::tensor)
            .cloned();
        let Some(name) = local else { return self.op(Op::FromLocal, arguments) };
        let mut tensor = arguments.required("local_tensor")?;
        arguments.take("run_check");
        if self.creation(&tensor).is_none() && self.holds(&name, Query::IsLocal)? {
            arguments.next("device_mesh");
            let is_own = matches!(arguments.next("placements"), Some(Value::Opaque(what, _)) if &*what == PLACEMENTS);
            require!(
                is_own,
                Syntax,
                "a result of `to_local` is supported only with its tensor's own `.placements`"
            );
            return self.run(Op::FromLocal, [tensor]);
        }
        let at = self.placements(&mut arguments)?;
        arguments.finish()?;
        // In PyTorch the result is no leaf, and each rank's `.grad` of the local tensor is its own.
        let is_replicated = at.nodes()[1..]
            .iter()
            .all(|each| each.expr() == Ok(Placement::<i64>::Replicate.into()));
        require!(
            is_replicated || !self.reads_grad || !self.holds(&name, Query::RequiresGrad)?,
            Syntax,
            "`.grad` is not supported with `from_local` of a tensor that requires grad; use `distribute_tensor`"
        );
        let (placements, sizes) =
            (self.items(at.clone())?, self.axes().iter().map(|axis| axis.size));
        for (placement, ranks) in placements.into_iter().zip(sizes.collect::<Vec<_>>()).rev() {
            tensor = match placement {
                Value::Data(Expr::Placement(Placement::Shard(dim))) => {
                    self.run(Op::Cat, [Value::list(vec![tensor; ranks]), dim.into()])?
                }
                Value::Data(Expr::Placement(Placement::Partial(Reduction::Sum))) => {
                    self.summed(tensor, ranks)?
                }
                _ => tensor,
            };
        }
        self.place(tensor, at)
    }

    /// Multiplies a tensor by the number of ranks. A creation op is scaled directly, since PyTorch cannot
    /// redistribute to `Partial`.
    fn summed(&mut self, tensor: Value, ranks: usize) -> Result<Value> {
        fn scale(data: &mut Expr, ranks: usize) {
            match data {
                Expr::List(items) => items.iter_mut().for_each(|item| scale(item, ranks)),
                _ => *data = Expr::binary(data.clone(), crate::BinaryOp::Mul, ranks),
            }
        }
        let dtype = self.tensor_attribute(tensor.clone(), "dtype")?;
        require!(dtype.expr()? != DType::Bool.into(), Syntax, "bool cannot be `Partial`");
        let is_seeded = !self.seedings.is_empty();
        match self.creation(&tensor).map(|made| (made.op, &mut made.arguments[..])) {
            // Unless `manual_seed` can repeat them, any random numbers will do.
            Some((Op::Randn | Op::Randint | Op::Rand, _)) if !is_seeded => {}
            Some((Op::Randn, _)) => {
                let made = self.creation(&tensor).expect("it was just made");
                let sizes = made.arguments.extract_if(.., |given| given.keyword.is_none());
                let size = match &sizes.map(|given| given.value).collect::<Vec<_>>()[..] {
                    [] => None,
                    [list @ Expr::List(_)] => Some(list.clone()),
                    several => Some(Expr::List(several.to_vec())),
                };
                let leading =
                    [0.0.into(), ranks.into()].into_iter().chain(size).map(Argument::positional);
                made.arguments.splice(..0, leading);
                made.op = Op::Normal;
            }
            Some((Op::Tensor, [data, ..]) | (Op::Full, [_, data, ..]))
                if data.keyword.is_none() && data.value.depth() < 8 =>
            {
                scale(&mut data.value, ranks);
            }
            _ => return self.run(Op::Mul, [tensor, ranks.into()]),
        }
        Ok(tensor)
    }
}

fn count(value: &Value) -> Result<usize> {
    usize::try_from(value.int()?).map_err(|_| value.is_not("a count"))
}

/// The arguments of a line like `mesh(dp=2, tp=2)`.
fn settings(arguments: Arguments) -> Result<Vec<(Name, usize, Position)>> {
    let setting = |CallArgument { keyword, value, position }| match (keyword, count(&value)) {
        (Some(name), Ok(count)) => Ok((name, count, position)),
        _ => Err(problem!(Argument, "expected `name=count`").at(position)),
    };
    arguments.0.into_iter().map(setting).collect()
}

/// The shape of nested lists of ranks, which must be in order from 0.
fn grid(ranks: &Value) -> Result<Vec<usize>> {
    let (mut sizes, mut level) = (Vec::new(), ranks);
    while let Value::List(items, _) = level
        && let Some(first) = items.first()
    {
        sizes.push(items.len());
        level = first;
    }
    let listed = ranks.nodes().into_iter().filter(|node| !matches!(node, Value::List(..)));
    let total = sizes.iter().fold(1, |total: usize, &size| total.saturating_mul(size));
    let is_in_order = listed.map(|rank| count(rank).ok()).eq((0..total).map(Some));
    require!(
        is_in_order,
        Syntax,
        "a `DeviceMesh` is supported only with lists of the ranks in order from 0"
    );
    Ok(sizes)
}
