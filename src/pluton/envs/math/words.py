"""Word lists of the `math` grader, in Granite's 12 languages. CLDR has the other units."""

import re

LANGUAGES = ("en", "de", "es", "fr", "ja", "pt", "ar", "cs", "it", "ko", "nl", "zh")


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# "billion" and "trillion" have their English values, also where French and German share the word.
_SCALE_WORDS_BY_FACTOR = {
    10: "十 십",
    12: "dozen dozens dutzend docena docenas douzaine douzaines dúzia dúzias dozzine dozijn",
    100: "hundred hundreds hundert cientos cento honderd مئة مائة 百 백",
    10**3: "thousand thousands tausend tsd mil mille milliers mila duizend tisíc tisíce tis "
    "ألف آلاف الف 千 천",
    10**4: "万 萬 만",
    10**5: "lakh lakhs",
    10**6: "million millions millionen mio mln millón millon millones milhão milhões milione "
    "milioni miljoen milion miliony milionů milión مليون ملايين",
    10**7: "crore crores",
    10**8: "亿 億 억",
    10**9: "billion billions bn milliard milliards milliarde milliarden mrd mld miliardo miliardi "
    "miljard miliarda miliardy miliard bilhão bilhões millardo millardos مليار مليارات",
    10**12: "trillion trillions billionen billón billones trilhão trilhões biljoen bilion biliony "
    "bilionů تريليون 兆 조",
    10**15: "quadrillion",
    10**18: "quintillion",
}
SCALE_FACTORS = {
    word: factor for factor, words in _SCALE_WORDS_BY_FACTOR.items() for word in words.split()
}
# Chinese, Japanese and Korean put no space between a scale word and a unit.
SCALE_WORD = "(?i:{})".format(
    "|".join(
        word if len(word) == 1 else rf"{word}(?![^\W\d])"
        for word in sorted(SCALE_FACTORS, key=len, reverse=True)
    )
)

# These change or negate a value, so they are not units even if a noun list or the question has one.
OPERATOR_WORD = re.compile(
    r"(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|twenty|thirty|forty"
    r"|fifty|(?:six|seven|eigh|nine)ty|\w+teen(?:th)?|\w*illi(?:on|ard)\w*|half|halve|third|fourth"
    r"|fifth|sixth|seventh|eighth|ninth|tenth|twelfth|hundredth|thousandth|gross|score|grand|twice|double"
    r"|triple|squared|cubed|doubled|tripled|halved|factorial|power|plus|minus|negative|inverse"
    r"|reciprocal|opposite|pi|sqrt|sin|cos|tan|alpha|beta|gamma|delta|theta|lambda|sigma|omega"
    r"|infinity|mill|error|nonsense|wrong|incorrect|false|maybe|perhaps|guess|least|most|than|halb\w?|hälfte|drittel"
    r"|viertel|oder|nicht|falsch|medi[oa]|tercio|demie?|tiers|mei[oa]|terço|mezz[oa]|terzi|půl"
    r"|niet|نصف)s?",
    re.IGNORECASE,
)
CJK_OPERATOR = re.compile(
    "[半多或不非错錯以至到左約约倍零一二三四五六七八九十百千万萬亿億兆반십백천만억]|分[之の]|平方$|立方$|乗|次方"
    "|また|ない|違|이상|이하|또는|분의|제곱$"
)

OPERATOR_PHRASE = re.compile(
    r"au (?:carré|cube)|al (?:cuadrado|cubo|quadrato)|ao (?:quadrado|cubo)|im quadrat|miles de\b"
    r"|k (?:dollars?|euros?|usd)\b|(?:square |cube )?root\b|/ ?[a-z]$",
    re.IGNORECASE,
)
# In "how many dozens" and "in millions", the scale word is the unit of the expected answer.
SCALE_QUESTION = re.compile(
    rf"(?i:(?:\b(?:how many|number of|in|en|em|wie viele|cuánt.s|quant.s?|combien de|hoeveel|kolik)"
    rf" |多少|何|몇 ?)({SCALE_WORD}))"
)

# Case-sensitive symbols, by the unit that they abbreviate. CLDR's shortest forms are not used:
# across 12 languages, too many of them are also a product of variables.
_SYMBOLS_BY_UNIT = {
    "meter": "m",
    "centimeter": "cm cc",
    "millimeter": "mm",
    "kilometer": "km kph kmh",
    "decimeter": "dm",
    "micrometer": "μm",
    "nanometer": "nm",
    "inch": "in",
    "foot": "ft",
    "yard": "yd yds",
    "mile": "mi mph",
    "hectare": "ha",
    "gram": "g",
    "kilogram": "kg kgs",
    "milligram": "mg",
    "microgram": "μg",
    "tonne": "t",
    "pound": "lb lbs",
    "ounce": "oz",
    "liter": "l L",
    "milliliter": "ml mL",
    "centiliter": "cl",
    "deciliter": "dl dL",
    "second": "s sec secs",
    "millisecond": "ms",
    "microsecond": "μs",
    "nanosecond": "ns",
    "minute": "min mins",
    "hour": "h hr hrs",
    "day": "d",
    "ante-meridiem": "AM",
    "post-meridiem": "PM",
    "year": "yr yrs",
    "degree": "° deg",
    "celsius": "°C",
    "fahrenheit": "°F",
    "kelvin": "K",
    "percent": "%",
    "newton": "N",
    "joule": "J",
    "kilojoule": "kJ",
    "watt": "W",
    "kilowatt": "kW kWh",
    "volt": "V",
    "ampere": "A",
    "ohm": "Ω",
    "hertz": "Hz",
    "pascal": "Pa",
    "electronvolt": "eV",
    "cent": "¢ ct cent cents",
    "dollar": "dollar dollars USD",
    "euro": "euro euros EUR",
}
UNIT_SYMBOLS = {
    symbol: unit for unit, symbols in _SYMBOLS_BY_UNIT.items() for symbol in symbols.split()
}
OTHER_SYMBOLS = _split_words(
    "C F T H Nm kN MJ MW mW mV kV mA μA μF pF nF μC kΩ Wb keV MeV GeV AU au pc kpc Mpc Å u sr erg "
    "ergs dyn amu KB kB MB GB TB qt pt Kč zł Rs st nd rd th "
    "kb Kb Mb Gb kbps Mbps Gbps"
)
# Without a space or `\text`, these are read as variables, as in a tension of `3mg`.
VARIABLE_PRODUCTS = _split_words("mg ms ns ct cc cl dl dm ha hr in mi nm pc pt qt au Pa eV Nm")

CONNECTORS = _split_words(
    "per a an each every of us in the sq cu pro je am im de d du des par por al à le la el ao "
    "di all za na في لكل من"
)
# These may follow a unit or a number, as in "5 years old" and "3 left".
QUALIFIERS = _split_words(
    """
    more less fewer left remaining total altogether old older younger long longer tall taller wide
    high deep away apart ago later earlier each apiece daily weekly monthly only alt insgesamt mehr
    """
)
# Count nouns and currencies that neither CLDR nor the English noun list has.
COUNT_NOUNS = _split_words(
    """
    people children men women teeth mice geese dice ways units times pieces pence yen yuan won rupee
    dollar euro cent chf gbp jpy cny rmb inr krw brl vertices matrices indices clock roots peso
    franc dirham riyal dinar integer digit sticker marble cookie cupcake crayon pencil widget stück
    stücke mal personen leute kinder schüler äpfel eier bücher punkte einheiten möglichkeiten autos
    tiere seiten blumen bälle kekse flaschen murmeln münzen teile franken unidades veces personas
    niños alumnos estudiantes manzanas huevos libros puntos piezas maneras formas coches páginas
    flores galletas botellas canicas monedas cajas dólar dólares pesos unités fois personnes enfants
    élèves étudiants pommes œufs oeufs livres façons pièces voitures fleurs bonbons bouteilles
    billes boîtes centimes vezes pessoas crianças alunos maçãs ovos livros pontos peças maneiras
    carros caixas reais centavos unità volte persone bambini studenti mele uova libri punti pezzi
    modi pagine dollari stuks keer mensen kinderen leerlingen appels eieren boeken punten manieren
    eenheden kusů kusy krát lidí osob dětí žáků jablek jablka vajec knih bodů způsobů korun koruny
    dolarů eur دولار دولارات ريال درهم دينار جنيه يورو تفاحة تفاحات بيضة كتاب كتب شخص أشخاص طالب
    طلاب مرة مرات قطعة وحدة
    """
)
CJK_COUNTERS = _split_words(
    """
    个 個 只 隻 条 條 本 张 張 件 辆 位 名 人 次 种 種 颗 顆 块 塊 元 角 毛 岁 歲 歳
    才 天 页 頁 支 枝 棵 朵 头 頭 匹 双 对 份 包 箱 盒 袋 瓶 杯 台 套 场 道 题 间 层
    片 根 粒 枚 把 封 首 组 排 圈 步 斤 倍 点 周 美元 美分 欧元 日元 英镑 平方 立方 单位
    つ 冊 回 円 羽 階 軒 足 着 組 通り 問 番 缶 切れ ドル セント ユーロ ページ 개 명 마리
    권 장 대 번 살 세 원 병 잔 그루 송이 켤레 가지 자루 조각 상자 벌 채 점 배 회 쪽 달러
    센트 유로
    """
)
