//! Sharing the CPU by priority.
//!
//! A guest that mostly waits runs on the guests' runtime, whatever its priority. One that computes moves to the
//! threads of its priority's lane, so that nobody queues behind it. The kernel divides the CPU between the lanes, and
//! between them and other programs. Within a lane guests take equal turns.

use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use hibernal_api::Failure;
use hibernal_scheduler::Priority;
use tokio::runtime::{Builder, Handle, Runtime};

/// How long a guest keeps a lane's thread before the next in line has it.
pub const TURN: Duration = Duration::from_millis(10);
/// The CPU time that a guest may be ahead of its waiting before it counts as computing.
const BURST: Duration = Duration::from_millis(20);
/// This gives a Normal thread about a fifth of the weight of a LatencyCritical one.
const NORMAL_NICENESS: i32 = 7;

/// How far a guest's computing is ahead of its waiting.
#[derive(Default)]
pub struct CpuDebt(Duration);

impl CpuDebt {
    pub fn used(&mut self, cpu: Duration) {
        // A long computation is forgotten as quickly as a short one.
        self.0 = (self.0 + cpu).min(2 * BURST);
    }

    /// A guest counts as computing once it uses half a core. For a BestEffort guest a twentieth is enough.
    pub fn waited(&mut self, time: Duration, priority: Priority) {
        self.0 = self.0.saturating_sub(if priority == Priority::BestEffort { time / 19 } else { time });
    }

    pub fn is_computing(&self) -> bool {
        self.0 > BURST
    }
}

/// Runs `work` in the lane of `priority`, after those that came before it.
pub async fn run<T: Send + 'static>(
    priority: Priority,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Failure> {
    let guests = Handle::current();
    let turn = lane(priority)?.spawn_blocking(move || {
        let _context = guests.enter();
        work()
    });
    turn.await.map_err(Failure::internal)
}

/// Only the runtime's pool for blocking work is used, whose threads exist only while there is work.
fn lane(priority: Priority) -> Result<&'static Runtime, Failure> {
    static LANES: [OnceLock<io::Result<Runtime>>; 3] = [const { OnceLock::new() }; 3];
    let (index, name) = match priority {
        Priority::LatencyCritical => (0, "lane-critical"),
        Priority::Normal => (1, "lane-normal"),
        Priority::BestEffort => (2, "lane-spare"),
    };
    let start = || {
        Builder::new_current_thread()
            .thread_name(name)
            .max_blocking_threads(std::thread::available_parallelism().map_or(1, usize::from))
            .on_thread_start(move || {
                if let Err(error) = lower_this_thread(priority) {
                    tracing::warn!(
                        "cannot lower the priority of a thread, so priorities share the CPU evenly: {error}"
                    );
                }
            })
            .build()
    };
    LANES[index].get_or_init(start).as_ref().map_err(Failure::internal)
}

/// On Linux both calls act on the calling thread alone.
fn lower_this_thread(priority: Priority) -> io::Result<()> {
    match priority {
        Priority::LatencyCritical => Ok(()),
        Priority::Normal => Ok(rustix::process::nice(NORMAL_NICENESS).map(drop)?),
        Priority::BestEffort => {
            // SAFETY: zero is the only priority that this policy takes, and is valid for any other field.
            let failed =
                unsafe { libc::pthread_setschedparam(libc::pthread_self(), libc::SCHED_IDLE, &std::mem::zeroed()) };
            if failed == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(failed)) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a guest that uses `share` of a core, in seeded bursts of up to 3 ms, ends up computing.
    fn ends_up_computing(priority: Priority, share: f64, seed: u64) -> bool {
        let (mut rng, mut debt) = (fastrand::Rng::with_seed(seed), CpuDebt::default());
        for _ in 0..2000 {
            let used = Duration::from_micros(rng.u64(50..3000));
            debt.waited(used.mul_f64(1.0 / share - 1.0), priority);
            debt.used(used);
        }
        debt.is_computing()
    }

    #[test]
    fn short_waits_do_not_hide_computing() {
        for seed in 0..20 {
            for (priority, light, heavy) in [(Priority::Normal, 0.45, 0.55), (Priority::BestEffort, 0.04, 0.06)] {
                assert!(!ends_up_computing(priority, light, seed), "seed {seed}: {priority:?} at {light}");
                assert!(ends_up_computing(priority, heavy, seed), "seed {seed}: {priority:?} at {heavy}");
            }
        }
    }

    #[test]
    fn an_hour_of_computing_is_forgotten_in_a_second() {
        let mut debt = CpuDebt::default();
        debt.used(Duration::from_secs(3600));
        assert!(debt.is_computing());
        debt.waited(Duration::from_secs(1), Priority::BestEffort);
        assert!(!debt.is_computing());
    }

    #[tokio::test]
    async fn each_lane_has_its_own_weight_and_leaves_the_callers_alone() {
        fn weight() -> (i32, i32) {
            // SAFETY: this only reads the calling thread's policy.
            (rustix::process::nice(0).unwrap(), unsafe { libc::sched_getscheduler(0) })
        }
        let (niceness, policy) = weight();
        let in_lane = async |priority| run(priority, weight).await.ok().unwrap();
        assert_eq!(in_lane(Priority::BestEffort).await.1, libc::SCHED_IDLE);
        assert_eq!(in_lane(Priority::Normal).await, ((niceness + NORMAL_NICENESS).min(19), policy));
        assert_eq!(in_lane(Priority::LatencyCritical).await, (niceness, policy));
        assert_eq!(weight(), (niceness, policy));
    }
}
