# How does the temperature vary over the year, and how sure can one year of readings make us?
data: data/nyc_weather_2013.csv
group_by: airport
y: temperature_f
x: time.dayofyear
frame: box
draws: 400 # for the 90% bands
output: results/seasons.zarr
