"""The demo's graph: cities, countries, continents and languages."""

# continent: {country: (main language, capital, other cities)}
_WORLD = {
    "Europe": {
        "France": ("French", "Paris", "Lyon", "Marseille"),
        "Germany": ("German", "Berlin", "Hamburg", "Munich"),
        "Austria": ("German", "Vienna", "Salzburg", "Graz"),
        "Spain": ("Spanish", "Madrid", "Seville", "Granada"),
        "Portugal": ("Portuguese", "Lisbon", "Porto", "Coimbra"),
        "Italy": ("Italian", "Rome", "Milan", "Naples"),
        "Ireland": ("English", "Dublin", "Cork", "Galway"),
    },
    "Asia": {
        "Japan": ("Japanese", "Tokyo", "Osaka", "Kyoto"),
        "China": ("Chinese", "Beijing", "Shanghai", "Chengdu"),
        "South Korea": ("Korean", "Seoul", "Busan", "Incheon"),
        "Saudi Arabia": ("Arabic", "Riyadh", "Jeddah", "Mecca"),
    },
    "Africa": {
        "Egypt": ("Arabic", "Cairo", "Alexandria", "Luxor"),
        "Morocco": ("Arabic", "Rabat", "Casablanca", "Marrakesh"),
        "Kenya": ("Swahili", "Nairobi", "Mombasa", "Kisumu"),
        "Angola": ("Portuguese", "Luanda", "Huambo", "Benguela"),
    },
    "North America": {
        "United States": ("English", "Washington", "Chicago", "Boston"),
        "Mexico": ("Spanish", "Mexico City", "Monterrey", "Tijuana"),
        "Cuba": ("Spanish", "Havana", "Camagüey", "Holguín"),
    },
    "South America": {
        "Brazil": ("Portuguese", "Brasília", "São Paulo", "Rio de Janeiro"),
        "Argentina": ("Spanish", "Buenos Aires", "Rosario", "Mendoza"),
        "Colombia": ("Spanish", "Bogotá", "Medellín", "Cali"),
    },
    "Oceania": {
        "Australia": ("English", "Canberra", "Sydney", "Melbourne"),
        "New Zealand": ("English", "Wellington", "Auckland", "Christchurch"),
    },
}

Fact = tuple[str, str, str]


def facts() -> tuple[list[Fact], list[Fact]]:
    """Facts to learn from, and held-out ones: one about a city of each country, which the others imply."""
    learned: list[Fact] = []
    held_out: list[Fact] = []
    for continent, countries in _WORLD.items():
        for country, (language, *cities) in countries.items():
            learned += [(country, "continent", continent), (country, "language", language)]
            learned += [(country, "capital", cities[0])]
            learned += [(city, "same country as", other) for city in cities for other in cities if other != city]
            places = {"country": country, "continent": continent, "language": language}
            about_cities = [(city, relation, place) for city in cities for relation, place in places.items()]
            held_out.append(about_cities.pop(len(places) + len(held_out) % len(places)))  # of the second city
            learned += about_cities
    return learned, held_out
