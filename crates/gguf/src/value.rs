//! A value in a file's metadata.

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Integer(i64),
    Float(f64),
    Flag(bool),
    Text(Box<str>),
    /// Of any one of the others.
    List(Box<[Value]>),
}

impl Value {
    /// A count, a size or a token's id.
    pub fn as_u32(&self) -> Option<u32> {
        if let Self::Integer(integer) = *self { integer.try_into().ok() } else { None }
    }

    pub fn as_f64(&self) -> Option<f64> {
        match *self {
            Self::Integer(integer) => Some(integer as f64),
            Self::Float(float) => Some(float),
            _ => None,
        }
    }

    /// Some writers store a flag as a number.
    pub fn as_flag(&self) -> Option<bool> {
        match *self {
            Self::Flag(flag) => Some(flag),
            Self::Integer(integer) => Some(integer != 0),
            _ => None,
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn as_list(&self) -> Option<&[Self]> {
        if let Self::List(list) = self { Some(list) } else { None }
    }
}
