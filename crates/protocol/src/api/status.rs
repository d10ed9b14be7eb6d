//! The statuses of runs, jobs, fleets and hosts.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

macro_rules! statuses {
    ($name:ident { $first:ident, $($variant:ident),* }) => {
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
        #[serde(rename_all = "lowercase")]
        pub enum $name { #[default] $first, $($variant),* }

        display_as_serialized!($name);
    };
}

statuses!(RunStatus { Submitted, Pending, Provisioning, Running, Terminating, Done, Failed, Terminated });
statuses!(JobStatus {
    Submitted,
    Provisioning,
    Pulling,
    Running,
    Terminating,
    Done,
    Failed,
    Terminated,
    Aborted
});
statuses!(FleetStatus { Submitted, Active, Failed, Terminating, Terminated });
statuses!(HostStatus { Provisioning, Idle, Busy, Unreachable, Failed, Terminating, Cordoned });

impl RunStatus {
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Done | Self::Failed | Self::Terminated)
    }
}
