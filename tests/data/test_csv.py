import pytest
from data.label_fixtures import load_boxes, write_file, write_images

from selftrain_det import UserError
from selftrain_det.data.formats.geometry import parse_number

HEADER = "filename,class,xmin,ymin,xmax,ymax\n"


@pytest.mark.parametrize(
    "text",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,64,48,cat,8,12,40,36",
        "\ufeffMy boxes\r\n\r\nFile Name;Label;X Min;Y Min;X Max;Y Max\r\n;;;;;\r\n"
        "a.jpg;cat;8,0;12;40;36,00\r\n",
        "image\tx\ty\twidth\theight\tlabel\tclass_id\na.jpg\t8\t12\t32\t24\tcat\t3",
        "image_id, width, height, x, y, w, h, name\na, 64, 48, 8, 12, 32, 24, cat",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\n"
        "cat,8,12,32,24,a.jpg,64,48",
        "path,class,x_center,y_center,width,height\nC:\\old\\a.jpg,cat,.375,.5,.5,.5",
        "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\na,cat,.125,.625,.25,.75,0",
        "image,class,x0,y0,x1,y1\na.jpg,cat,8,12,40,36",
        "image,class,x1,y1,x2,y2,x3,y3,x4,y4\na.jpg,cat,20,12,40,20,30,36,8,30",
        'image,bbox,class\na.jpg,"[8.0, 12.0, 32.0, 24.0]",cat',
        "a.jpg,8,12,40,36,cat",
        f"{HEADER}a.jpg,cat,8,12,40,36\n{HEADER}",
    ],
)
def test_column_and_delimiter_variants(tmp_path, text):
    write_images(tmp_path, ["a"])
    assert load_boxes(write_file(tmp_path / "boxes.csv", text)) == {"a": [("cat", 8, 12, 40, 36)]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2", "no header"),
        ("image,species,xmin,ymin,xmax,ymax\na.jpg,cat,8,12,40,36", "no class column.*species"),
        (f"{HEADER}a.jpg,cat,8,12,40,", "line 2.*not a number"),
        (f"{HEADER}a.jpg,cat,8,5,12,40,36", "line 2.*7 cells"),
        (f"{HEADER}a.jpg,,8,12,40,36", "line 2.*class name"),
        (f'{HEADER}a.jpg,cat,8,12,"1,040",36', "decimals or thousands"),
        (f"{HEADER}a.jpg,cat,8,12,1.040,36".replace(",", ";"), "decimals or thousands"),
        ("image,class,x,y,w,h\na.jpg,cat,.3,.5,.5,.5", "normalized"),
        ("image,class,x,y,w,h,angle\na.jpg,cat,8,9,9,9,30", "pivot"),
        ("a.jpg,30,20,10,10,cat", "x1, y1, x2, y2"),
        ("image,class,label,x,y,w,h\na.jpg,cat,big,8,9,9,9\na.jpg,cat,small,1,1,5,5", "disagree"),
    ],
)
def test_ambiguous_tables_raise(tmp_path, text, message):
    write_images(tmp_path, ["a"])
    with pytest.raises(UserError, match=f"boxes.csv.*{message}"):
        load_boxes(write_file(tmp_path / "boxes.csv", text))


@pytest.mark.parametrize("text", ["1240,25", "1,240.25", "1.240,25", "1\xa0240,25"])
def test_unambiguous_number_formats(text):
    assert parse_number(text) == 1240.25
