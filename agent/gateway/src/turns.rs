//! Keeps one operator's flood of requests from delaying the others.
//!
//! Each operator has a few requests under way at once, and an allowance of them. Past its allowance it is not refused:
//! its requests go one at a time through a lane that all such operators share, and give way to everyone else's.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, timeout},
};

/// One operator's requests that may wait for the head of their answer at once.
const CONCURRENT: usize = 4;
/// The allowance: one request in this time, and this many saved up.
const INTERVAL: Duration = Duration::from_millis(20);
const BURST: u32 = 200;
/// The longest that a request in the shared lane gives way.
const GIVE_WAY: Duration = Duration::from_millis(20);
/// A request that takes longer loses its place. It may be waiting for a webhook, which has requests of its own.
const HOLD: Duration = Duration::from_millis(500);

/// What all operators share.
pub(crate) struct Traffic {
    lane: Semaphore,
    /// The requests under way that are within their allowance.
    prompt: watch::Sender<usize>,
}

impl Default for Traffic {
    fn default() -> Self {
        Self { lane: Semaphore::new(1), prompt: watch::Sender::new(0) }
    }
}

/// One operator's share.
pub(crate) struct Turns {
    places: Semaphore,
    /// When the whole burst will have been saved up again.
    full_at: Mutex<Instant>,
}

struct Prompt<'a>(&'a Traffic);

impl<'a> Prompt<'a> {
    fn new(traffic: &'a Traffic) -> Self {
        traffic.prompt.send_modify(|count| *count += 1);
        Self(traffic)
    }
}

impl Drop for Prompt<'_> {
    fn drop(&mut self) {
        self.0.prompt.send_modify(|count| *count -= 1);
    }
}

impl Turns {
    pub(crate) fn new() -> Self {
        Self { places: Semaphore::new(CONCURRENT), full_at: Mutex::new(Instant::now()) }
    }

    /// Carries out `request` when its turn comes. Pinning it in the caller keeps this future small.
    pub(crate) async fn take<F: Future + Unpin>(&self, traffic: &Traffic, mut request: F) -> F::Output {
        {
            let _place = self.places.acquire().await;
            let (_prompt, _lane);
            if self.spend_allowance() {
                _prompt = Prompt::new(traffic);
            } else {
                _lane = traffic.lane.acquire().await;
                let _ = timeout(GIVE_WAY, traffic.prompt.subscribe().wait_for(|count| *count == 0)).await;
            }
            if let Ok(answer) = timeout(HOLD, &mut request).await {
                return answer;
            }
        }
        request.await
    }

    fn spend_allowance(&self) -> bool {
        let (now, mut full_at) = (Instant::now(), self.full_at.lock());
        let after = (*full_at).max(now) + INTERVAL;
        let allowed = after - now <= INTERVAL * BURST;
        if allowed {
            *full_at = after;
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures::future::join_all;
    use tokio::time::sleep;

    use super::*;

    /// Stands for the time that a server with one core spends on a request.
    const SERVICE: Duration = Duration::from_millis(5);

    async fn request(turns: &Turns, traffic: &Traffic, server: &Semaphore) -> Duration {
        let began = Instant::now();
        let serve = async {
            let _core = server.acquire().await;
            sleep(SERVICE).await;
        };
        turns.take(traffic, pin!(serve)).await;
        began.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_costs_others_a_few_requests_time_however_wide_it_is() {
        for seed in 0..10 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (traffic, server) = (Traffic::default(), Semaphore::new(1));
            let (flooder, neighbour) = (Turns::new(), Turns::new());
            let flood = join_all((0..rng.usize(50..500)).map(|_| async {
                loop {
                    request(&flooder, &traffic, &server).await;
                }
            }));
            let waits = async {
                let mut waits = Vec::new();
                for _ in 0..100 {
                    sleep(Duration::from_millis(rng.u64(20..200))).await;
                    waits.push(request(&neighbour, &traffic, &server).await);
                }
                waits
            };
            let mut waits = tokio::select! {
                _ = flood => unreachable!(),
                waits = waits => waits,
            };
            waits.sort();
            assert!(waits[99] <= SERVICE * (CONCURRENT as u32 + 1), "seed {seed}: at worst {:?}", waits[99]);
            assert!(waits[50] <= SERVICE * 3, "seed {seed}: typically {:?}", waits[50]);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_busy_operator_alone_keeps_the_server_busy() {
        let (traffic, server, turns) = (Traffic::default(), Semaphore::new(1), Turns::new());
        for _ in 0..5 * BURST {
            assert_eq!(request(&turns, &traffic, &server).await, SERVICE);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn requests_that_wait_for_a_later_one_do_not_block_it() {
        let (traffic, turns, admitted) = (Traffic::default(), Turns::new(), watch::Sender::new(false));
        let waiting = join_all((0..CONCURRENT).map(|_| async {
            turns.take(&traffic, pin!(async { admitted.subscribe().wait_for(|done| *done).await.is_ok() })).await
        }));
        let began = Instant::now();
        let webhook = async { turns.take(&traffic, pin!(async { admitted.send_replace(true) })).await };
        assert_eq!(tokio::join!(waiting, webhook).0, [true; CONCURRENT]);
        assert_eq!(began.elapsed(), HOLD);
    }
}
