//! A node is lost in each of three ways, and comes back.

use std::time::Duration;

use anyhow::Result;

use crate::site::Site;

const NAMES: [&str; 3] = ["a", "b", "c"];

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_frozen_or_cut_off_nodes_operators_move_and_never_write_from_two_nodes() -> Result<()> {
    let mut site = Site::new(&NAMES, 6).await?;
    for node in 0..3 {
        site.start(node).await?;
    }
    site.members(&NAMES).await?;
    site.deploy().await?;
    let load = |places: &[usize], node| places.iter().filter(|place| **place == node).count();
    let spread = site.placed("two operators on each node", |places| (0..3).all(|node| load(places, node) == 2)).await?;

    // A restart is no loss: the node resumes, and nothing moves.
    let moves = site.audit.moves()?.len();
    site.start(0).await?;
    site.ring.send().await?;
    assert_eq!(site.placed("the ring to be whole", |_| true).await?, spread);
    assert_eq!(site.audit.moves()?.len(), moves);

    let kill = async |site: &mut Site| {
        site.nodes[0].host.kill();
        Ok(())
    };
    site.lose(0, "killed", kill).await?;
    site.start(0).await?;
    site.members(&NAMES).await?;

    site.lose(1, "frozen", async |site| site.nodes[1].host.freeze()).await?;
    // Its guests' timers are overdue, and their connections are still open.
    site.nodes[1].host.thaw()?;
    site.nodes[1].host.logged(": this node has lost its Lease").await?;
    site.members(&NAMES).await?;

    let cut = async |site: &mut Site| {
        site.nodes[2].relay.go_silent();
        Ok(())
    };
    site.lose(2, "cut-off", cut).await?;
    assert!(site.nodes[2].host.log().contains("this node has lost its Lease, so its operators stop"));
    site.nodes[2].relay.restore();
    site.members(&NAMES).await?;
    site.ring.send().await?;

    let moves = site.audit.moves()?;
    for node in &site.nodes {
        let longest = moves.iter().filter(|moved| moved.from == node.source).map(|moved| moved.pause).max();
        assert!(longest >= Some(Duration::from_secs(15)), "no time was left for requests in flight: {moves:#?}");
    }
    println!("{} writes of operators, {} moves", site.audit.by_operator()?.values().flatten().count(), moves.len());
    Ok(())
}
