//! Disjoint sets of numbers, each known by its least.

pub struct Sets(Vec<u32>);

impl Sets {
    pub fn new(count: usize) -> Sets {
        Sets((0..count as u32).collect())
    }

    pub fn least(&mut self, mut member: u32) -> u32 {
        while self.0[member as usize] != member {
            self.0[member as usize] = self.0[self.0[member as usize] as usize];
            member = self.0[member as usize];
        }
        member
    }

    /// Unless they were one set already, returns the name that stays and the one that goes.
    pub fn join(&mut self, members: [u32; 2]) -> Option<[u32; 2]> {
        let [a, b] = members.map(|member| self.least(member));
        self.0[a.max(b) as usize] = a.min(b);
        (a != b).then_some([a.min(b), a.max(b)])
    }

    /// Each member's set, counted from 0 in the order of their names, and how many there are.
    pub fn numbers(mut self) -> (Vec<u32>, usize) {
        let mut count = 0;
        for member in 0..self.0.len() {
            let parent = self.0[member] as usize;
            count += u32::from(parent == member);
            self.0[member] = if parent == member { count - 1 } else { self.0[parent] };
        }
        (self.0, count as usize)
    }
}
