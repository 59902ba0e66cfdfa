//! A program's `Sequential`. The language changes a net by statements, and the runtime wraps layers
//! as it builds them, so the statements are collected and the net is built when it is needed.

use std::cell::RefCell;
use std::rc::Rc;

use shardcheck_core::nn::{
    Activation, CausalSelfAttention, Embedding, Init, LayerNorm, Linear, LlamaBlock, Module,
    Parameter, RmsNorm, Sequential, TransformerBlock,
};
use shardcheck_core::{Error, FsdpOptions, Gelu, Mesh, Result, Sharded, Tensor, fully_shard};
use shardcheck_model::{Dense, Instruction, Layer, Op};

use super::convert;
use super::parts::Parts;

pub struct Net {
    layers: Vec<Layer>,
    weights: Vec<Init>,
    recomputed: Vec<usize>,
    parts: Rc<Parts>,
    edits: RefCell<Vec<Edit>>,
    built: RefCell<Option<Rc<Built>>>,
}

#[derive(Clone)]
enum Edit {
    Tie { first: usize, second: usize },
    Freeze(usize),
    Parallelize { layer: usize, axis: String, style: Style },
    SplitSequence { axis: String },
    FullyShard(Sharding),
}

#[derive(Clone)]
struct Sharding {
    options: FsdpOptions,
    axis: Option<String>,
    /// The layers that are groups of their own. `None` is all.
    groups: Option<Vec<usize>>,
}

#[derive(Clone, Copy)]
enum Style {
    Colwise,
    Rowwise,
    Block,
}

pub struct Built {
    root: Root,
    /// The parameters in the order in which the model indexes them. Tying weights does not shift the
    /// indices.
    pub parameters: Rc<[Parameter]>,
    /// This rank's coordinate on the mesh axis that FSDP shards over.
    pub shard_coordinate: usize,
}

enum Root {
    Plain(Sequential),
    Sharded(Sharded<Sequential>),
}

/// A layer before it is boxed as a `Module`, while it can still be tied or parallelized.
enum TypedLayer {
    Linear(Linear),
    Embedding(Embedding),
    LayerNorm(LayerNorm),
    RmsNorm(RmsNorm),
    Activation(Activation),
    Attention(CausalSelfAttention),
    Block(Box<TransformerBlock>),
    Llama(Box<LlamaBlock>),
}

impl Net {
    pub fn new(
        layers: Vec<Layer>,
        weights: &[Dense],
        recomputed: Vec<usize>,
        parts: &Rc<Parts>,
    ) -> Self {
        let init =
            |dense: &Dense| Init::values(dense.values.iter().map(|&value| value as f32).collect());
        let (edits, built) = Default::default();
        Self {
            layers,
            weights: weights.iter().map(init).collect(),
            recomputed,
            parts: Rc::clone(parts),
            edits,
            built,
        }
    }

    /// Applies `tie`, `freeze`, `parallelize` or `fully_shard`. After an error nothing has changed.
    pub fn edit(&self, mesh: &Mesh, instruction: &Instruction) -> Result<()> {
        let mut edits = self.edits.borrow().clone();
        edits.extend(Edit::read(instruction)?);
        let built = self.build(mesh, &edits)?;
        // Building only validated the edits and allocated nothing. The net is kept after `fully_shard`,
        // which no edit can follow.
        self.built.replace((instruction.op == Op::FullyShard).then(|| Rc::new(built)));
        self.edits.replace(edits);
        Ok(())
    }

    pub fn if_built(&self) -> Option<Rc<Built>> {
        self.built.borrow().clone()
    }

    pub fn built(&self, mesh: &Mesh) -> Result<Rc<Built>> {
        if let Some(built) = self.if_built() {
            return Ok(built);
        }
        let built = Rc::new(self.build(mesh, &self.edits.borrow())?);
        self.built.replace(Some(Rc::clone(&built)));
        Ok(built)
    }

    fn build(&self, mesh: &Mesh, edits: &[Edit]) -> Result<Built> {
        let mut typed: Vec<_> = self.layers.iter().map(TypedLayer::new).collect();
        let declared = typed.iter().flat_map(|layer| layer.module().parameters());
        let parameters: Rc<[Parameter]> = declared.collect();
        for (parameter, init) in parameters.iter().zip(&self.weights) {
            parameter.set_init(init.clone());
        }
        let mut sharding = None;
        for edit in edits {
            match *edit {
                Edit::Tie { first, second } => {
                    let shared = typed[first].weight()?.clone();
                    let replaced = typed[second].weight()?;
                    if replaced.shape() != shared.shape() {
                        return Err(Error::invalid(
                            "tie",
                            format!("{shared:?} is not like {replaced:?}"),
                        ));
                    }
                    *replaced = shared;
                }
                Edit::Freeze(layer) => {
                    typed[layer].module().parameters().iter().for_each(Parameter::freeze)
                }
                Edit::Parallelize { layer, ref axis, style } => {
                    let parallel = typed.remove(layer).parallelize(mesh, axis, style)?;
                    typed.insert(layer, parallel);
                }
                Edit::SplitSequence { ref axis } => {
                    let split = typed.into_iter().map(|layer| layer.split_sequence(mesh, axis));
                    typed = split.collect::<Result<_>>()?;
                }
                Edit::FullyShard(ref requested) => sharding = Some(requested),
            }
        }
        let layers = typed.into_iter().enumerate().map(|(position, layer)| {
            self.parts.wrap(layer.into_module(), position, self.recomputed.contains(&position))
        });
        let Some(Sharding { options, axis, groups }) = sharding else {
            let root: Sequential = layers.collect();
            root.place(mesh)?;
            return Ok(Built { root: Root::Plain(root), parameters, shard_coordinate: 0 });
        };
        let group = |(position, layer): (usize, Box<dyn Module>)| -> Result<Box<dyn Module>> {
            let is_group = groups.as_ref().is_none_or(|groups| groups.contains(&position));
            if !is_group || layer.named_parameters().is_empty() {
                return Ok(layer);
            }
            Ok(Box::new(fully_shard(
                layer,
                mesh,
                options.clone().name(format!("layer {position}")),
            )?))
        };
        let root: Sequential = layers.enumerate().map(group).collect::<Result<_>>()?;
        Ok(Built {
            root: Root::Sharded(fully_shard(root, mesh, options.clone().name("root"))?),
            parameters,
            shard_coordinate: mesh.coordinates()
                [axis.as_ref().map_or(Ok(0), |name| mesh.axis(name))?],
        })
    }
}

impl Edit {
    fn read(instruction: &Instruction) -> Result<Vec<Self>> {
        let position = |param| convert::unsigned(instruction.int(param));
        let positions = |param| convert::all_unsigned(instruction.ints(param));
        Ok(match instruction.op {
            Op::Tie => vec![Self::Tie { first: position("first")?, second: position("second")? }],
            Op::Freeze => positions("layers")?.into_iter().map(Self::Freeze).collect(),
            Op::Parallelize => {
                let styles = [
                    ("colwise", Style::Colwise),
                    ("rowwise", Style::Rowwise),
                    ("blocks", Style::Block),
                ];
                let mut edits = Vec::new();
                for (param, style) in styles {
                    let edit = |layer| Self::Parallelize {
                        layer,
                        axis: instruction.string("axis").to_owned(),
                        style,
                    };
                    edits.extend(positions(param)?.into_iter().map(edit));
                }
                let axis = instruction.string("axis").to_owned();
                edits.extend(instruction.flag("sequence").then_some(Self::SplitSequence { axis }));
                edits
            }
            _ => vec![Self::FullyShard(Sharding {
                options: fsdp_options(instruction),
                axis: instruction.opt_string("shard").map(str::to_owned),
                groups: Some(positions("groups")?).filter(|_| !instruction.flag("per_layer")),
            })],
        })
    }
}

fn fsdp_options(instruction: &Instruction) -> FsdpOptions {
    let mut options = FsdpOptions::default();
    if let Some(axis) = instruction.opt_string("shard") {
        options = options.shard(axis);
    }
    if let Some(axis) = instruction.opt_string("replicate") {
        options = options.replicate(axis);
    }
    if let Some(reshard) = instruction.opt_flag("reshard_after_forward") {
        options = options.reshard_after_forward(reshard);
    }
    if let Some(dtype) = instruction.opt_dtype("param_dtype") {
        options = options.param_dtype(convert::dtype(dtype));
    }
    if let Some(dtype) = instruction.opt_dtype("reduce_dtype") {
        options = options.reduce_dtype(convert::dtype(dtype));
    }
    if let Some(factor) = instruction.opt_float("divide_factor") {
        options = options.divide_factor(factor);
    }
    options
}

impl Built {
    pub fn module(&self) -> &dyn Module {
        match &self.root {
            Root::Plain(root) => root,
            Root::Sharded(root) => root,
        }
    }

    pub fn forward(&self, input: &Tensor, skip: &[usize]) -> Result<Tensor> {
        match &self.root {
            _ if skip.is_empty() => self.module().forward(input),
            Root::Plain(root) => root.forward_skipping(input, skip),
            Root::Sharded(root) => {
                root.call(input, |root, input| root.forward_skipping(input, skip))
            }
        }
    }
}

impl TypedLayer {
    fn new(layer: &Layer) -> Self {
        match *layer {
            Layer::Linear { inputs, outputs, bias: true } => {
                Self::Linear(Linear::new(inputs, outputs))
            }
            Layer::Linear { inputs, outputs, bias: false } => {
                Self::Linear(Linear::new(inputs, outputs).without_bias())
            }
            Layer::Embedding { rows, dim } => Self::Embedding(Embedding::new(rows, dim)),
            Layer::LayerNorm { dim, eps } => {
                let mut layer = LayerNorm::new(dim);
                layer.eps = eps;
                Self::LayerNorm(layer)
            }
            Layer::RmsNorm { dim, eps } => Self::RmsNorm(RmsNorm::new(dim, eps)),
            Layer::LlamaBlock { dim, heads, kv_heads, hidden, eps, rope_theta } => {
                let mut block = LlamaBlock::new(dim, heads, kv_heads, hidden, eps);
                block.attention.rope_theta = rope_theta;
                Self::Llama(Box::new(block))
            }
            Layer::Gelu { tanh: true } => Self::Activation(Activation::Gelu(Gelu::Tanh)),
            Layer::Gelu { tanh: false } => Self::Activation(Activation::Gelu(Gelu::Erf)),
            Layer::Relu => Self::Activation(Activation::Relu),
            Layer::Silu => Self::Activation(Activation::Silu),
            Layer::Tanh => Self::Activation(Activation::Tanh),
            Layer::Sigmoid => Self::Activation(Activation::Sigmoid),
            Layer::CausalSelfAttention { dim, heads } => {
                Self::Attention(CausalSelfAttention::new(dim, heads))
            }
            Layer::TransformerBlock { dim, heads, hidden } => {
                Self::Block(Box::new(TransformerBlock::new(dim, heads, hidden)))
            }
        }
    }

    fn module(&self) -> &dyn Module {
        match self {
            Self::Linear(layer) => layer,
            Self::Embedding(layer) => layer,
            Self::LayerNorm(layer) => layer,
            Self::RmsNorm(layer) => layer,
            Self::Activation(layer) => layer,
            Self::Attention(layer) => layer,
            Self::Block(layer) => layer,
            Self::Llama(layer) => layer,
        }
    }

    fn into_module(self) -> Box<dyn Module> {
        match self {
            Self::Linear(layer) => Box::new(layer),
            Self::Embedding(layer) => Box::new(layer),
            Self::LayerNorm(layer) => Box::new(layer),
            Self::RmsNorm(layer) => Box::new(layer),
            Self::Activation(layer) => Box::new(layer),
            Self::Attention(layer) => Box::new(layer),
            Self::Block(layer) => layer,
            Self::Llama(layer) => layer,
        }
    }

    fn weight(&mut self) -> Result<&mut Parameter> {
        match self {
            Self::Linear(Linear { weight, .. })
            | Self::Embedding(Embedding { weight, .. })
            | Self::LayerNorm(LayerNorm { weight, .. })
            | Self::RmsNorm(RmsNorm { weight, .. }) => Ok(weight),
            _ => Err(Error::invalid("tie", "the layer has no single weight")),
        }
    }

    fn split_sequence(self, mesh: &Mesh, axis: &str) -> Result<Self> {
        Ok(match self {
            Self::Linear(layer) => Self::Linear(layer.sequence_parallel()),
            Self::Embedding(layer) => Self::Embedding(layer.sequence_parallel()),
            Self::LayerNorm(layer) => Self::LayerNorm(layer.sequence_parallel(mesh, axis)?),
            Self::RmsNorm(layer) => Self::RmsNorm(layer.sequence_parallel(mesh, axis)?),
            Self::Llama(layer) => Self::Llama(Box::new(layer.sequence_parallel(mesh, axis)?)),
            Self::Activation(_) => self,
            Self::Attention(layer) => Self::Attention(layer.sequence_parallel()),
            Self::Block(layer) => Self::Block(Box::new(layer.sequence_parallel(mesh, axis)?)),
        })
    }

    fn parallelize(self, mesh: &Mesh, axis: &str, style: Style) -> Result<Self> {
        Ok(match (self, style) {
            (Self::Linear(layer), Style::Colwise) => Self::Linear(layer.colwise(mesh, axis)?),
            (Self::Linear(layer), Style::Rowwise) => Self::Linear(layer.rowwise(mesh, axis)?),
            (Self::Embedding(layer), Style::Colwise) => Self::Embedding(layer.colwise(mesh, axis)?),
            (Self::Embedding(layer), Style::Rowwise) => Self::Embedding(layer.rowwise(mesh, axis)?),
            (Self::Attention(layer), Style::Block) => {
                Self::Attention(layer.parallelize(mesh, axis)?)
            }
            (Self::Block(layer), Style::Block) => {
                Self::Block(Box::new(layer.parallelize(mesh, axis)?))
            }
            (Self::Llama(layer), Style::Block) => {
                Self::Llama(Box::new(layer.parallelize(mesh, axis)?))
            }
            _ => return Err(Error::invalid("parallelize", "the layer cannot be split that way")),
        })
    }
}
