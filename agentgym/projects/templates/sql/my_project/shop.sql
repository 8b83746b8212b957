create table products (name text primary key, price integer not null, stock integer not null);

insert into products values
    ('lamps', 49, 42),
    ('rugs', 73, 500),
    ('desks', 38, 304),
    ('chairs', 21, 366),
    ('clocks', 82, 467),
    ('mugs', 62, 849),
    ('plates', 91, 581),
    ('bowls', 28, 958),
    ('vases', 7, 683),
    ('towels', 66, 273),
    ('pillows', 93, 814),
    ('mirrors', 58, 788),
    ('candles', 78, 308),
    ('baskets', 71, 885),
    ('kettles', 45, 159),
    ('pans', 89, 907),
    ('forks', 51, 792),
    ('spoons', 55, 262),
    ('brooms', 90, 965),
    ('buckets', 38, 265);
