module recommender

go 1.19
