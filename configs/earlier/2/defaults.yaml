# What these keys were in effect, up to release 2. A run or a data folder from then keeps these values.
data: {character_coverage: 1.0, length_ratio: 1.0, add_characters: false}
train: {always_learn: []}
