use std::borrow::Cow;

use minijinja::Value;

/// Makes [`Params`], with the syntax of a struct literal: `params! { width, eps: 1e-6 }`.
#[macro_export]
macro_rules! params {
    ($($name:ident $(: $value:expr)?),* $(,)?) => {
        $crate::Params(vec![$((stringify!($name), $crate::Param::from($crate::params!(@ $name $($value)?)))),*])
    };
    (@ $name:ident) => { $name };
    (@ $name:ident $value:expr) => { $value };
}

/// Named values for a template.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Params(#[doc(hidden)] pub Vec<(&'static str, Param)>);

impl Params {
    /// Adds `none` under each of `names` that has no value yet.
    pub(crate) fn default_to_none(&mut self, names: &[&'static str]) {
        for &name in names {
            if self.0.iter().all(|(given, _)| *given != name) {
                self.0.push((name, Param::None));
            }
        }
    }
}

/// A value for a template. Make one with `into`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each variant is named for its type")]
pub enum Param {
    None,
    Flag(bool),
    Integer(u32),
    /// The bits of a finite f32.
    Float(u32),
    Text(Cow<'static, str>),
    List(Vec<Param>),
    Map(Params),
}

impl Param {
    pub(crate) fn to_value(&self) -> Value {
        match self {
            Self::None => Value::from(()),
            Self::Flag(flag) => Value::from(*flag),
            Self::Integer(integer) => Value::from(*integer),
            Self::Float(bits) => Value::from(format!("{:e}f", f32::from_bits(*bits))),
            Self::Text(text) => Value::from(&**text),
            Self::List(items) => items.iter().map(Self::to_value).collect::<Vec<_>>().into(),
            Self::Map(params) => {
                let pairs = params.0.iter().map(|(name, param)| (*name, param.to_value()));
                pairs.collect::<std::collections::BTreeMap<_, _>>().into()
            }
        }
    }
}

macro_rules! from {
    ($($type:ty => $make:expr,)*) => {$(
        impl From<$type> for Param {
            fn from(value: $type) -> Self {
                $make(value)
            }
        }
    )*};
}

from! {
    bool => Param::Flag,
    u32 => Param::Integer,
    f32 => |float: f32| Param::Float(float.to_bits()),
    &'static str => |text: &'static str| Param::Text(text.into()),
    String => |text: String| Param::Text(text.into()),
    Params => Param::Map,
}

impl<T: Into<Param>> From<Option<T>> for Param {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::None, Into::into)
    }
}

impl<T: Into<Param>> From<Vec<T>> for Param {
    fn from(items: Vec<T>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}
