# How does wind speed depend on its direction, at each of New York's three airports?
data: data/nyc_weather_2013.csv
group_by: airport
y: wind_speed_mph
x: wind_direction_deg
periodic: {wind_direction_deg: [0, 360]}
bounds: {wind_speed_mph: [2.9, 45]}
outside: drop # calm hours, and one reading of 1,048 mph
frame: box
prior: {kind: matern, smoothness: 2.5}
sweep:
  prior.length: {log: [0.05, 1.6, 6]}
  prior.amplitude: [1, 3, 10]
folds: {blocks: 5} # neighbouring hours are alike, so hold out whole seasons
output: results/wind.zarr
