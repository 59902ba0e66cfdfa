//! Nets, their sharding, gradients, optimizers and checkpoints.

use shardcheck_model::{DType, Fsdp, Layer, Net, Op, Value};
use shardcheck_verify::contract::Data;

use super::{Call, Translator, Untranslatable, Values, call, list, quoted, spelling};

impl Translator {
    pub(super) fn training(
        &mut self,
        op: Call<'_>,
        data: &Data,
    ) -> Result<Vec<String>, Untranslatable> {
        let [net, optimizer] = ["net", "optimizer"]
            .map(|param| op.get(param).map(spelling::value).unwrap_or_default());
        let parameters =
            format!("{net}.{}()", if self.is_bare { "parameters" } else { "distinct" });
        let line = match op.op {
            Op::Sequential if op.ints("recompute").is_empty() || self.is_plain => {
                self.sequential(op, data)
            }
            Op::Sequential => {
                call("recompute", [self.sequential(op, data), op.argument("recompute")])
            }
            Op::Tie => {
                format!("{net}[{}].weight = {net}[{}].weight", op.int("second"), op.int("first"))
            }
            Op::Freeze => {
                let freeze = |layer| format!("{net}[{layer}].requires_grad_(False)");
                return Ok(op.ints("layers").iter().map(freeze).collect());
            }
            Op::FullyShard if self.is_plain && op.opt_float("divide_factor").is_some() => {
                call("divide_whole", [net, op.argument("divide_factor")])
            }
            Op::Parallelize | Op::FullyShard if self.is_plain => return Ok(Vec::new()),
            Op::Parallelize => self.parallelize(op)?,
            Op::FullyShard => return self.fully_shard(op),
            Op::Forward if self.is_bare => {
                format!("DTensor.from_local({net}({}.full_tensor()), mesh)", op.argument("input"))
            }
            Op::Forward => self.forward(op)?,
            Op::Backward if !self.is_plain && self.syncs_unreached_net(op) => {
                return Err("FSDP syncs only in a backward that passes through the net".to_owned());
            }
            Op::Backward => return Ok(self.backward(op)),
            Op::Grad => format!("{}.grad.clone()", op.argument("input")),
            Op::Sgd | Op::AdamW => self::optimizer(op, &parameters),
            Op::SetLr => format!("{optimizer}.param_groups[0][\"lr\"] = {}", op.argument("lr")),
            Op::ClipGradNorm => {
                let norm =
                    format!("nn.utils.clip_grad_norm_({parameters}, {})", op.argument("max_norm"));
                if self.is_plain { norm } else { format!("replicated({norm}, mesh)") }
            }
            Op::ZeroGrad if !self.is_plain && self.awaits_sync(op)? => {
                return Err("FSDP has no way to drop gradients that await a sync".to_owned());
            }
            Op::Step | Op::ZeroGrad => format!("{optimizer}.{}()", op.op.name()),
            // `save` and `load`. `get_state_dict` has faults even without sharding, so the plain
            // reference avoids it.
            _ => {
                let is_plain = self.is_plain || op.string("via") == "state_dict";
                let route = if is_plain { ", is_plain=True" } else { "" };
                format!(
                    "{}(folder, {}, {net}, {optimizer}{route})",
                    op.op.name(),
                    op.argument("slot")
                )
            }
        };
        Ok(vec![op.assign(line)])
    }

    fn net(&self, op: Call<'_>) -> Result<&Net, Untranslatable> {
        let net = op.names_read().find_map(|name| self.checker.net(name));
        net.ok_or_else(|| "a training statement has no net".to_owned())
    }

    fn awaits_sync(&self, op: Call<'_>) -> Result<bool, Untranslatable> {
        Ok(self.net(op)?.parameters.iter().any(|parameter| parameter.has_unsynchronized_grad))
    }

    /// Whether this backward is to sync the gradients of a net that it does not reach.
    fn syncs_unreached_net(&self, op: Call<'_>) -> bool {
        let is_reached =
            |id| self.upstream.get(op.name("input")).is_some_and(|nets| nets.contains(&id));
        let waits = |net: &Net| {
            net.fsdp.is_some()
                && net.parameters.iter().any(|parameter| parameter.has_unsynchronized_grad)
        };
        op.flag("sync")
            && self
                .nets()
                .any(|(_, id)| !is_reached(id) && self.checker.net_by_id(id).is_some_and(waits))
    }

    fn sequential(&mut self, op: Call<'_>, data: &Data) -> String {
        let layers = match (op.value("layers"), op.int("repeat")) {
            (Value::Layers(once), repeat @ 2..) => {
                vec![format!(
                    "*(layer for _ in range({repeat}) for layer in {})",
                    list(once.iter().map(layer))
                )]
            }
            _ => op.layers().map(layer).collect(),
        };
        match data {
            Data::Weights(weights) if self.values != Values::Random && !weights.is_empty() => {
                let weights = weights.iter().map(|weight| self.elements(vec![weight.clone()]));
                format!("{}.start_from({}, device)", call("Net", layers), list(weights))
            }
            _ => call(if self.is_bare { "nn.Sequential" } else { "Net" }, layers) + ".to(device)",
        }
    }

    /// An expression for the submesh of these axes. FSDP2 needs its submeshes to share a root that has
    /// them in order, with the tensor-parallel axis `last` at the end.
    fn submesh(&self, axes: &[usize], last: Option<usize>) -> Result<String, Untranslatable> {
        let all = &self.checker.mesh().axes;
        let mut order: Vec<_> = (0..all.len()).collect();
        match last {
            Some(_) if !axes.is_sorted() => {
                return Err("HSDP's axes must be in order beside tensor parallelism".to_owned());
            }
            Some(last) => order.sort_by_key(|&axis| axis == last),
            None if axes.is_sorted() => {}
            None => order.swap(axes[0], axes[1]),
        }
        let names = |axes: &[usize]| {
            axes.iter().map(|&axis| quoted(&all[axis].name)).collect::<Vec<_>>().join(", ")
        };
        let root = if order.is_sorted() {
            "mesh".to_owned()
        } else {
            format!("reordered(mesh, {})", names(&order))
        };
        Ok(if axes == order { root } else { format!("{root}[{}]", names(axes)) })
    }

    fn parallelize(&self, op: Call<'_>) -> Result<String, Untranslatable> {
        let axis =
            self.checker.mesh().axis(op.string("axis")).map_err(|mistake| mistake.message)?;
        let [mut colwise, mut rowwise] = ["colwise", "rowwise"]
            .map(|style| op.ints(style).iter().map(i64::to_string).collect::<Vec<_>>());
        for &block in op.ints("blocks") {
            let mut attention = block.to_string();
            let layer = self.net(op)?.layers[block as usize];
            colwise
                .extend(matches!(layer, Layer::LlamaBlock { .. }).then(|| format!("{block}.gate")));
            if let Layer::TransformerBlock { .. } | Layer::LlamaBlock { .. } = layer {
                attention += ".attention";
                colwise.push(format!("{block}.up"));
                rowwise.push(format!("{block}.down"));
            }
            colwise.extend(["query", "key", "value"].map(|part| format!("{attention}.{part}")));
            rowwise.push(format!("{attention}.output"));
        }
        let [colwise, rowwise] =
            [colwise, rowwise].map(|names| list(names.iter().map(|name| quoted(name))));
        let (net, mesh) = (op.argument("net"), self.submesh(&[axis], Some(axis))?);
        let styles = [format!("colwise={colwise}"), format!("rowwise={rowwise}")];
        Ok(call(
            "parallelize",
            [net, mesh].into_iter().chain(styles).chain(op.keywords(["sequence"])),
        ))
    }

    fn fully_shard(&self, op: Call<'_>) -> Result<Vec<String>, Untranslatable> {
        let (name, net, mesh) = (op.argument("net"), self.net(op)?, self.checker.mesh());
        let axis = |param| op.opt_string(param).and_then(|name| mesh.axis(name).ok());
        let axes: Vec<_> =
            axis("replicate").into_iter().chain([axis("shard").unwrap_or(0)]).collect();
        let mut options = vec![format!("mesh={}", self.submesh(&axes, net.parallel_axis)?)];
        options.extend(op.keywords(["reshard_after_forward"]));
        options.extend(op.opt_dtype("param_dtype").map(|dtype| {
            let reduced = op.opt_dtype("reduce_dtype").unwrap_or(DType::Float32);
            format!(
                "mp_policy={}",
                call("MixedPrecisionPolicy", [dtype, reduced].map(spelling::dtype))
            )
        }));
        let options = options.join(", ");
        // PyTorch wants all users of a tied weight in one group, so `per_layer` leaves them in the root's.
        let is_group = |&layer: &usize| {
            let mut declared = net.declared_by(layer);
            op.ints("groups").contains(&(layer as i64))
                || (op.flag("per_layer")
                    && !declared.is_empty()
                    && !declared.any(|index| net.is_tied(index)))
        };
        let groups: Vec<_> = (0..net.layers.len()).filter(is_group).collect();
        let mut lines = match groups.len() {
            count @ 2.. if count == net.layers.len() => {
                vec![format!("for layer in {name}:\n    fully_shard(layer, {options})")]
            }
            _ => groups
                .iter()
                .map(|layer| format!("fully_shard({name}[{layer}], {options})"))
                .collect(),
        };
        lines.push(format!("fully_shard({name}, {options})"));
        if op.opt_float("divide_factor").is_some() {
            lines.push(format!("divide({name}, {})", op.argument("divide_factor")));
        }
        lines.extend((!self.is_bare).then(|| format!("{name}.sharded = {name}.held()")));
        Ok(lines)
    }

    fn forward(&self, op: Call<'_>) -> Result<String, Untranslatable> {
        let fsdp = self.net(op)?.fsdp;
        let mut arguments = vec![op.argument("net"), op.argument("input")];
        if self.is_plain {
            let dtype = fsdp.and_then(|fsdp| fsdp.param_dtype);
            arguments.push(dtype.map_or("None".to_owned(), spelling::dtype));
        } else if let Some(Fsdp { shard_axis, replicate_axis, .. }) = fsdp {
            let axes = replicate_axis.into_iter().chain([shard_axis]);
            arguments.push(format!(
                "over={}",
                list(axes.map(|axis| quoted(&self.checker.mesh().axes[axis].name)))
            ));
        }
        let serial = self.checker.serial();
        arguments.extend((self.shown == Some(serial)).then(|| format!("shown_as={serial}")));
        arguments.extend(op.keywords(["grad", "skip"]));
        if let (Some(skipper), Some(fsdp), false) = (op.opt_int("skip_on"), fsdp, self.is_plain) {
            let axis = quoted(&self.checker.mesh().axes[fsdp.shard_axis].name);
            let skip = arguments.pop().unwrap_or_default();
            arguments.push(format!("{skip} if mesh.get_local_rank({axis}) == {skipper} else []"));
        }
        Ok(call(if self.is_plain { "forward_whole" } else { "forward" }, arguments))
    }

    fn backward(&mut self, op: Call<'_>) -> Vec<String> {
        let is_sharded = |id| self.checker.net_by_id(id).is_some_and(|net| net.fsdp.is_some());
        let sharded: Vec<_> =
            self.nets().filter(|&(_, id)| !self.is_plain && is_sharded(id)).collect();
        let mut lines = Vec::new();
        for (net, id) in sharded {
            let wanted = ["sync", "all_reduce"].map(|param| op.flag(param));
            let is_changing = op.changing("sync").or(op.changing("all_reduce")).is_some();
            if self.syncs.insert(id, wanted).unwrap_or([true; 2]) != wanted || is_changing {
                // `set_requires_gradient_sync` sets the all-reduce flag too, so it comes first.
                lines.push(format!("{net}.set_requires_gradient_sync({})", op.argument("sync")));
                if !op.keywords(["all_reduce"]).is_empty() {
                    lines.push(format!(
                        "{net}.set_requires_all_reduce({})",
                        op.argument("all_reduce")
                    ));
                }
            }
        }
        // Without the clone, a leaf's gradient could be a view of the given one.
        let gradient = op.keywords(["gradient"]).into_iter().map(|given| given + ".clone()");
        lines.push(call(&format!("{}.backward", op.argument("input")), gradient));
        lines
    }
}

fn optimizer(op: Call<'_>, parameters: &str) -> String {
    let mut arguments = vec![parameters.to_owned()];
    arguments.extend(op.keywords(op.op.spec().params[1..].iter().map(|param| param.name)));
    // On a GPU, PyTorch would otherwise default to `foreach=True`.
    if op.op == Op::AdamW && !op.flag("fused") && !op.flag("foreach") {
        arguments.push("foreach=False".to_owned());
    }
    call(&format!("torch.optim.{}", op.op.name()), arguments)
}

fn layer(layer: &Layer) -> String {
    match *layer {
        Layer::Linear { inputs, outputs, bias: true } => format!("nn.Linear({inputs}, {outputs})"),
        Layer::Linear { inputs, outputs, .. } => {
            format!("nn.Linear({inputs}, {outputs}, bias=False)")
        }
        Layer::Embedding { rows, dim } => format!("nn.Embedding({rows}, {dim})"),
        Layer::LayerNorm { dim, eps } => format!("nn.LayerNorm({dim}, eps={eps:?})"),
        Layer::RmsNorm { dim, eps } => format!("nn.RMSNorm({dim}, eps={eps:?})"),
        Layer::LlamaBlock { dim, heads, kv_heads, hidden, eps, rope_theta } => {
            format!("LlamaBlock({dim}, {heads}, {kv_heads}, {hidden}, {eps:?}, {rope_theta:?})")
        }
        Layer::Gelu { tanh: true } => "nn.GELU(\"tanh\")".to_owned(),
        Layer::Gelu { tanh: false } => "nn.GELU()".to_owned(),
        Layer::Relu => "nn.ReLU()".to_owned(),
        Layer::Silu => "nn.SiLU()".to_owned(),
        Layer::Tanh => "nn.Tanh()".to_owned(),
        Layer::Sigmoid => "nn.Sigmoid()".to_owned(),
        Layer::CausalSelfAttention { dim, heads } => format!("CausalSelfAttention({dim}, {heads})"),
        Layer::TransformerBlock { dim, heads, hidden } => {
            format!("TransformerBlock({dim}, {heads}, {hidden})")
        }
    }
}
