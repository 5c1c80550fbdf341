//! The `Device` resource: one appliance's operating system, and when it may restart for an update.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A node that runs the Hibernal appliance. It has the node's name, and the node makes it.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "hibernal.dev",
    version = "v1alpha1",
    kind = "Device",
    doc = "A node that runs the Hibernal appliance.",
    status = "DeviceStatus",
    printcolumn = r#"{"name":"Version","type":"string","jsonPath":".status.os.version"}"#,
    printcolumn = r#"{"name":"Slot","type":"string","jsonPath":".status.os.slot"}"#,
    printcolumn = r#"{"name":"Phase","type":"string","jsonPath":".status.os.phase"}"#,
    printcolumn = r#"{"name":"Progress","type":"integer","jsonPath":".status.os.progress"}"#,
    printcolumn = r#"{"name":"Board","type":"string","priority":1,"jsonPath":".status.os.board"}"#,
    printcolumn = r#"{"name":"Kubernetes","type":"string","priority":1,"jsonPath":".status.os.kubernetes"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.os.message"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct DeviceSpec {
    /// When the device may restart into an update. Without one, at any time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub maintenance_window: Option<MaintenanceWindow>,
    /// A version whose failure on this device no longer halts the others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ignored_failure: Option<String>,
}

/// A time of day, in UTC. One that ends no later than it starts runs over midnight.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MaintenanceWindow {
    /// When it opens, such as 02:00.
    #[schemars(regex(pattern = r"^([01][0-9]|2[0-3]):[0-5][0-9]$"))]
    pub start: String,
    /// When it closes.
    #[schemars(regex(pattern = r"^([01][0-9]|2[0-3]):[0-5][0-9]$"))]
    pub end: String,
    /// The days on which it opens. Without any, every day.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub days: Vec<Weekday>,
}

/// A day of the week.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Weekday {
    Mon,
    Tue,
    Wed,
    Thu,
    Fri,
    Sat,
    Sun,
}

impl Weekday {
    /// From Monday.
    pub const ALL: [Self; 7] = [Self::Mon, Self::Tue, Self::Wed, Self::Thu, Self::Fri, Self::Sat, Self::Sun];
}

impl MaintenanceWindow {
    const DAY: u64 = 24 * 60;

    /// The minutes since midnight of a time such as `02:30`.
    pub fn minute_of(time: &str) -> Option<u64> {
        let digits = |part: &str| part.parse().ok().filter(|number: &u64| format!("{number:02}") == part);
        let (hour, minute) = time.split_once(':')?;
        Some(digits(hour).filter(|hour| *hour < 24)? * 60 + digits(minute).filter(|minute| *minute < 60)?)
    }

    /// Whether it is open this many seconds after the start of 1970.
    pub fn is_open(&self, seconds: u64) -> bool {
        let (Some(start), Some(end)) = (Self::minute_of(&self.start), Self::minute_of(&self.end)) else { return false };
        let length = (end + Self::DAY - start - 1) % Self::DAY + 1;
        // Counted from the window's start on a Monday. 1970 began on a Thursday.
        let since = seconds / 60 + 3 * Self::DAY - start;
        let opened_on = Weekday::ALL[(since / Self::DAY % 7) as usize];
        since % Self::DAY < length && (self.days.is_empty() || self.days.contains(&opened_on))
    }
}

impl std::fmt::Display for MaintenanceWindow {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.days.iter().try_for_each(|day| write!(f, "{day:?} "))?;
        write!(f, "{}-{} UTC", self.start, self.end)
    }
}

/// What a device reports.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DeviceStatus {
    /// Its operating system.
    #[serde(default)]
    pub os: OsStatus,
}

/// A device's operating system. Nodes of two versions read each other's, so every field is optional.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct OsStatus {
    /// The running version.
    pub version: String,
    /// The slot that it runs from: A or B.
    pub slot: String,
    /// The board that updates must be for.
    pub board: String,
    /// The version of its Kubernetes.
    pub kubernetes: String,
    /// Whether the device runs an API server.
    pub server: bool,
    /// Idle, Receiving, Installing, Preparing, Blocked, Waiting, Halted, Restarting, Trial or RolledBack.
    pub phase: String,
    /// How much of the phase is done, in percent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<i32>,
    /// What the device is doing or waiting for, or what went wrong.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// In the phase Waiting: Window, Server or Turn.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting_for: Option<String>,
    /// The version that the device is to switch to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub staged_version: Option<String>,
    /// The version that a rollback would return to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous_version: Option<String>,
    /// The last switch, if it was undone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<OsFailure>,
}

/// A version that a device tried and gave up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OsFailure {
    /// The version.
    pub version: String,
    /// Why.
    pub reason: String,
}

/// The values of [`OsStatus::phase`].
pub mod os_phase {
    /// There is nothing to do.
    pub const IDLE: &str = "Idle";
    /// An update is being uploaded or downloaded.
    pub const RECEIVING: &str = "Receiving";
    /// An update is being verified, or written to the other slot.
    pub const INSTALLING: &str = "Installing";
    /// Operators are being compiled for the staged system.
    pub const PREPARING: &str = "Preparing";
    /// The device will not switch until somebody mends what the message names.
    pub const BLOCKED: &str = "Blocked";
    /// It waits for the maintenance window, or for other nodes.
    pub const WAITING: &str = "Waiting";
    /// The staged version has failed on another node.
    pub const HALTED: &str = "Halted";
    /// It is restarting into the other slot.
    pub const RESTARTING: &str = "Restarting";
    /// The new system runs, and is not yet marked good.
    pub const TRIAL: &str = "Trial";
    /// The last switch was undone.
    pub const ROLLED_BACK: &str = "RolledBack";
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 2024-01-01, a Monday.
    const MONDAY: u64 = 1_704_067_200;

    #[test]
    fn a_window_is_open_for_exactly_its_minutes_of_the_week() {
        let mut rng = fastrand::Rng::with_seed(6);
        for round in 0..100 {
            let start = rng.u64(..1440);
            let end = if round % 10 == 0 { start } else { rng.u64(..1440) };
            let days: Vec<_> = Weekday::ALL.into_iter().filter(|_| rng.u8(..4) == 0).collect();
            let mut expected = vec![false; 7 * 1440];
            for day in (0..7).filter(|day| days.is_empty() || days.contains(&Weekday::ALL[*day as usize])) {
                for minute in start..if end > start { end } else { end + 1440 } {
                    expected[((day * 1440 + minute) % (7 * 1440)) as usize] = true;
                }
            }
            let [start, end] = [start, end].map(|minute| format!("{:02}:{:02}", minute / 60, minute % 60));
            let window = MaintenanceWindow { start, end, days };
            let found = (0..7 * 1440).map(|minute| window.is_open(MONDAY + minute * 60 + 59));
            assert!(found.eq(expected), "{window}");
        }
    }

    #[test]
    fn only_hours_and_minutes_are_a_time() {
        assert_eq!(MaintenanceWindow::minute_of("23:59"), Some(1439));
        for wrong in ["24:00", "2:00", "02:60", "+2:00", "02:00:00", ""] {
            assert_eq!(MaintenanceWindow::minute_of(wrong), None, "{wrong}");
        }
    }
}
