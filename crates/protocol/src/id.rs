//! Ids and names as types of their own, so that one kind cannot be passed for another.

use std::borrow::Cow;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
        #[serde(transparent)]
        #[schemars(inline, description = "")]
        pub struct $name(pub Uuid);

        impl $name {
            pub fn random() -> Self {
                Self(Uuid::new_v4())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }

        impl std::str::FromStr for $name {
            type Err = uuid::Error;

            fn from_str(text: &str) -> Result<Self, uuid::Error> {
                text.parse().map(Self)
            }
        }
    )*};
}

ids! {
    /// A run's id. Checks have one too.
    RunId;
    HostId;
    AllocationId;
    /// New each time that a cloud fleet is made, even under an old name.
    FleetId;
}

impl From<FleetId> for Uuid {
    fn from(fleet: FleetId) -> Self {
        fleet.0
    }
}

/// On Slurm, an allocation's jobs share one folder, as if they were on one host.
impl From<AllocationId> for HostId {
    fn from(allocation: AllocationId) -> Self {
        Self(allocation.0)
    }
}

/// These sets are open: the catalogues add to them, and stored runs may hold names that have since gone.
macro_rules! names {
    ($($(#[$doc:meta])* $name:ident { $($constant:ident = $text:literal),* })*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        #[serde(transparent)]
        #[schemars(inline, description = "")]
        pub struct $name(Cow<'static, str>);

        impl $name {
            $(pub const $constant: Self = Self::new($text);)*

            pub const fn new(name: &'static str) -> Self {
                Self(Cow::Borrowed(name))
            }
        }

        impl PartialEq<&str> for $name {
            fn eq(&self, name: &&str) -> bool {
                self.0 == *name
            }
        }

        impl std::ops::Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    )*};
}

names! {
    /// The cause of a failure, from `causes.toml`.
    Cause { UNKNOWN = "unknown", NODE_LOST = "node-lost", PREEMPTED = "preempted", HANG = "hang" }
    /// The kind of a finding in a host's inventory.
    FindingCode { GPU_COUNT = "gpu-count", GPU_HARDWARE = "gpu-hardware" }
}

impl Cause {
    /// Whether a node went away, which says nothing about the job.
    pub fn is_node_loss(&self) -> bool {
        [Self::NODE_LOST, Self::PREEMPTED].contains(self)
    }
}
