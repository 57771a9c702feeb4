//! How finely weights and KV are held.

use std::fmt;
use std::str::FromStr;

use kvloom_kernels::{Format, Isa, Quant};

/// What weights that a checkpoint has as floats become.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Precision {
    #[default]
    Bf16,
    Int8,
    /// Four bits for most matrices, and more for those whose errors weigh most.
    Int4,
}

/// What a matrix is for, as far as that decides how much its errors change the logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Queries, keys, gates and their like.
    Input,
    Values,
    /// It ends a mixer.
    MixerOutput,
    /// It ends an MLP.
    Down,
    /// It gives the logits.
    Head,
    /// A small error in it changes which experts run.
    Router,
}

impl FromStr for Precision {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = [Self::Bf16, Self::Int8, Self::Int4].into_iter().find(|precision| precision.name() == name);
        found.ok_or_else(|| format!("the quantization `{name}` is not bf16, int8 or int4"))
    }
}

impl Precision {
    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        }
    }

    /// `None` leaves a matrix in floats.
    pub(crate) fn format(self, role: Role) -> Option<Format> {
        let quant = match (self, role) {
            (Self::Bf16, _) | (_, Role::Router) => return None,
            (Self::Int8, _) => Quant::Int8,
            (Self::Int4, Role::Input) => Quant::Int4,
            (Self::Int4, Role::MixerOutput | Role::Down) => Quant::Int5,
            (Self::Int4, Role::Values | Role::Head) => Quant::Int6,
        };
        Some(quant.into())
    }

    /// What a weight takes, on average over a usual model.
    pub(crate) fn bits(self) -> f64 {
        match self {
            Self::Bf16 => 16.0,
            Self::Int8 => 8.25,
            Self::Int4 => 4.8,
        }
    }
}

/// How a model is computed.
#[derive(Clone, Copy, Debug)]
pub struct Arithmetic {
    pub isa: Isa,
    pub precision: Precision,
    /// Whether keys and values are stored as bytes.
    pub int8_kv: bool,
}

impl fmt::Display for Arithmetic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{} on {}", self.precision.name(), if self.int8_kv { " with int8 KV" } else { "" }, self.isa)
    }
}

impl From<Isa> for Arithmetic {
    fn from(isa: Isa) -> Self {
        Self { isa, precision: Precision::default(), int8_kv: false }
    }
}
