//! Tells a product with experts which of them each workgroup takes.

use weftline_kernels::Value;
use weftline_shaders::params;

use crate::lower::{Dispatch, Lowering};
use crate::resource::Resource;
use crate::weights::expert_count;

/// How rows choose the experts of a product.
#[derive(Clone, Copy)]
pub struct Routing {
    pub route: Value,
    pub experts: u32,
    /// By each row.
    pub chosen: u32,
}

impl Routing {
    /// The rows that an average expert has.
    pub fn share(self, rows: u32) -> u32 {
        rows * self.chosen / self.experts
    }

    /// The most tiles of `tile_rows` that the choices of `rows` can need, with one expert in each.
    pub fn tiles(self, rows: u32, tile_rows: u32) -> u32 {
        let choices = rows * self.chosen;
        (choices + self.experts.min(choices) * (tile_rows - 1)) / tile_rows
    }
}

impl Lowering<'_> {
    pub(super) fn routing(&self, route: Value) -> Routing {
        Routing { route, experts: expert_count(self.plan, route), chosen: self.plan.width(route) / 2 }
    }

    /// The choices, sorted into tiles of `tile_rows` by a dispatch before the first product that needs them.
    pub(super) fn tile_table(&mut self, routing: Routing, tile_rows: u32) -> Resource {
        let Routing { route, experts, chosen } = routing;
        if let Some(&table) = self.tile_tables.get(&(route, tile_rows)) {
            return table;
        }
        let rows = self.rows(route);
        let tiles = routing.tiles(rows, tile_rows);
        let table = self.temporary(1 + tile_rows, tiles);
        let params = params! { experts, chosen, choices: rows * chosen, tile_rows, tiles };
        let sort = Dispatch::new("expert_tiles", params, [experts, 1, 1]).reads("route", self.home(route));
        self.dispatches.push(sort.writes("tiles", table));
        self.tile_tables.insert((route, tile_rows), table);
        table
    }
}
